"""Runs in a worker: writes the script for one case on a target, and runs it."""

import runpy
import sys
import tempfile
from pathlib import Path

from pytest_dsv4.harness import cpu
from pytest_dsv4.report import script
from pytest_dsv4.scripts import direct


def status(device, target, case, result):
    """None if it would replay through the package."""
    parts = direct.write(device, target, case, result, [])
    if parts is None:
        return None
    sys.modules[script.CPU_FOLDER] = cpu
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.pt").write_bytes(parts.tensors)
        Path(folder, "script.py").write_text(script.calling(result, parts))
        try:
            runpy.run_path(f"{folder}/script.py", run_name="__main__")
        except SystemExit as end:
            return end.code
    return 0
