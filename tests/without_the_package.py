"""Runs a script as if neither this package, nor pytest, nor Hypothesis were installed."""

import importlib.machinery
import runpy
import sys

INSTALLED = set(sys.path)


class Hiding:
    """A finder that sees none of them, but for a copy that the script itself puts on the path."""

    def __init__(self, finder):
        self._finder = finder

    def __getattr__(self, name):
        return getattr(self._finder, name)

    def find_spec(self, name, path, target=None):
        if name in ("pytest_dsv4", "pytest", "hypothesis"):
            added = [entry for entry in sys.path[:1] if entry not in INSTALLED]
            return importlib.machinery.PathFinder.find_spec(name, added)
        return self._finder.find_spec(name, path, target)


sys.meta_path[:] = map(Hiding, sys.meta_path)
runpy.run_path(sys.argv[1], run_name="__main__")
