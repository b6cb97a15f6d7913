"""Runs the whole suite on each unpacked release. Records its verdicts, and adds its violations to
the known-failures file that is shipped for it, if there is one.

python -m docgen.survey FOLDER [RELEASE ...] [--device=cpu|cuda]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from docgen import verdicts
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.known_writing import update_known
from pytest_dsv4.report.reports import read_report

_ROOT = Path(__file__).parents[1]
_LEFT_OUT = {
    # Lengths out of range can wedge a GPU under this one kernel.
    "vllm-0.27.1": "(hardened or pipeline) and persistent",
    # Its module imports only with all the packages, and the versions, that the release pins.
    "sglang-0.5.19": "torch-paged",
    "sglang-0.5.20": "torch-paged",
    # Host logic, with the same verdicts on a CPU.
    "cuda": "test_gate or test_dispatch",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m docgen.survey")
    parser.add_argument("folder", type=Path, help="holds a folder such as vllm-0.28.0 for each")
    parser.add_argument("releases", nargs="*", help="default: all of them")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    given = parser.parse_intermixed_args()
    folder = given.folder.resolve()
    for name in given.releases or sorted(path.name for path in folder.glob("*-*")):
        if not (folder / name).is_dir():
            parser.error(f"{name} is not in {folder}")
        try:
            known = verdicts.KNOWN / f"{name}.toml"
            report = read_report(_run(folder, name, given.device))
            verdicts.record([report])
            if known.exists():
                update_known(known, report.results)
        except BadInput as problem:
            parser.error(f"{name}: {problem}")


def _run(folder: Path, name: str, device: str) -> Path:
    report = _ROOT / "dsv4-report" / name
    (report / "report.json").unlink(missing_ok=True)
    path = [folder / name, folder / "deps", _ROOT / "tests/releases/site", _ROOT]
    kept = " and ".join(f"not ({_LEFT_OUT[key]})" for key in (name, device) if key in _LEFT_OUT)
    subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "-p", "pytest_dsv4", "--dsv4-only", "-q", "--tb=no"),
            *("-nauto", "--maxprocesses=4", "--dist=worksteal", "-k", kept),
            *("-p", "no:cacheprovider"),  # or another release's failures would be replayed
            f"--dsv4-target={name.partition('-')[0]}",
            f"--dsv4-device={device}",
            f"--dsv4-report={report}",
            *("--dsv4-profile=ci", "--dsv4-seed=0", "--dsv4-shrink-time=5", "--dsv4-no-pinned"),
        ],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))},
        check=False,  # violations are what it is for
    )
    return report


if __name__ == "__main__":
    main()
