"""No public query."""
