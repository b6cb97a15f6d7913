"""Writes a failing kernel check as plain Python, which needs only torch and the target."""
