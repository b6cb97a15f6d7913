"""Decode metadata, by the three paths that engines take."""
