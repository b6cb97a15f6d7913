"""Exact top-k by radix select, in Triton."""
