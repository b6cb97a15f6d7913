"""Runs a script as if neither this package, nor pytest, nor Hypothesis were installed."""

import runpy
import sys


class Hiding:
    def __init__(self, finder):
        self._finder = finder

    def __getattr__(self, name):
        return getattr(self._finder, name)

    def find_spec(self, name, path, target=None):
        hidden = name in ("pytest_dsv4", "pytest", "hypothesis")
        return None if hidden else self._finder.find_spec(name, path, target)


sys.meta_path[:] = map(Hiding, sys.meta_path)
runpy.run_path(sys.argv[1], run_name="__main__")
