"""Triton's operations against torch and CUDA's rules, whether interpreted or compiled."""
