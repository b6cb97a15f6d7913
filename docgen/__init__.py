"""Writes the parts of the manual that come from the clauses, and from reports."""
