"""Results as data, and their renderings."""
