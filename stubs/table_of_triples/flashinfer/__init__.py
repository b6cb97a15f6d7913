"""Broken: the entries do not unpack as (heads, top-k)."""

__version__ = "99"
