"""The clauses, one module for each contract."""
