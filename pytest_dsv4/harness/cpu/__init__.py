"""What stands in for a GPU on a CPU.

It imports nothing else of this package, so that a script can have a copy beside it.
"""
