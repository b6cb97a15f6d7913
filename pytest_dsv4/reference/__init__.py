"""Implementations that conform, shaped like production code."""
