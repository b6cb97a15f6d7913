"""Runs a script as if neither this package, nor pytest, nor Hypothesis were installed."""

import importlib.machinery
import runpy
import sys

INSTALLED = set(sys.path)


class Hider:
    """Leaves only a copy that the script itself puts on the path."""

    def find_spec(self, name, path, target=None):
        if name == "pytest_dsv4":
            folders = [entry for entry in sys.path[:1] if entry not in INSTALLED]
            if spec := importlib.machinery.PathFinder.find_spec(name, folders):
                return spec
        if name in ("pytest_dsv4", "pytest", "hypothesis"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None


sys.meta_path.insert(0, Hider())
runpy.run_path(sys.argv[1], run_name="__main__")
