"""As 0.6.18: a set of (heads, top-k) pairs, with two more top-k widths."""

__version__ = "0.6.18"
