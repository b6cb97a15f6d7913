"""As 0.6.12: there is no SM120 module."""

__version__ = "0.6.12"
