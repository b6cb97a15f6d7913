"""Controls and variants for the metadata contract."""
