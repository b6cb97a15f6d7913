"""Targets that call the real code of released engines. One folder for each engine."""
