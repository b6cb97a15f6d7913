"""Draws cases, and shrinks the first that fails."""
