"""Runs a script as if neither this package, nor pytest, nor Hypothesis were installed."""

import importlib.util
import runpy
import sys
from pathlib import Path

sys.path[:] = [entry for entry in sys.path if not Path(entry, "pytest_dsv4").is_dir()]
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
assert importlib.util.find_spec("pytest_dsv4") is None
sys.modules.update(hypothesis=None, pytest=None)
runpy.run_path(sys.argv[1], run_name="__main__")
