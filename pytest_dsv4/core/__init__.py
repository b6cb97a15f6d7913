"""The vocabulary that the pytest process and the worker share. Imports no torch."""
