"""Calls a target on a device: guarded buffers, graphs, streams and blame."""
