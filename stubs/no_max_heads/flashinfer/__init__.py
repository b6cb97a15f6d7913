"""Broken: an envelope that does not say where it ends, which is sooner than one would guess."""

__version__ = "99"
