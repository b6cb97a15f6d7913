"""Broken: the module is there, and the table is not."""

__version__ = "99"
