"""Controls and variants for the top-k contract."""
