"""The worker process, and the pytest process's handle on it."""
