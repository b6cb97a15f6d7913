"""Broken: the import raises, and not an ImportError."""

raise RuntimeError("flashinfer does not match the installed CUDA")
