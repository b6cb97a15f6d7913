"""As 0.7.0: the table answers `in`, and cannot be iterated."""

__version__ = "0.7.0"
