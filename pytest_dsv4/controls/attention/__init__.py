"""Sparse attention's faults, and its legal variants."""
