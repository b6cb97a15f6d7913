"""As 0.6.16: a set of (heads, top-k) pairs."""

__version__ = "0.6.16.post3"
