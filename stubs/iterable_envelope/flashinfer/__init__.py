"""As 0.7.1 and later: iteration gives only some of what the table contains."""

__version__ = "0.7.1"
