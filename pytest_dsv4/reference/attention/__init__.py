"""Sparse attention in Triton, over a bf16 or a paged FP8 cache."""
