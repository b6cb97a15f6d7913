"""The reference under compute-sanitizer's memcheck and racecheck, at the smoke profile."""

from __future__ import annotations

import shutil
import subprocess

from benchmarks.runs import REFERENCE, Options, suite_command
from benchmarks.tables import print_table


def measure(options: Options) -> None:
    if not shutil.which("compute-sanitizer"):
        raise SystemExit("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    # In one process, since a worker is killed before the sanitizer could sum up.
    suite = suite_command(options, REFERENCE, "--dsv4-profile=smoke", "--dsv4-in-process")
    statuses = {
        tool: subprocess.call(["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", *suite])
        for tool in ("memcheck", "racecheck")
    }
    print_table(("Tool", "Exit status"), statuses.items())
    if any(statuses.values()):
        raise SystemExit(1)
