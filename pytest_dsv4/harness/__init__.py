"""Runs cases against targets, whatever they do. Knows no contract."""
