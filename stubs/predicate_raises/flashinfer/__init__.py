"""Broken: asking the envelope raises."""

__version__ = "99"
