"""The time that a hang or a crash takes to report, with shrinking and without."""

from __future__ import annotations

from pathlib import Path

from benchmarks.runs import Options, run_suite
from benchmarks.tables import print_table
from pytest_dsv4.report.results import Result

_WAITS = str(Path(__file__).with_name("hanging.py"))
_FAULTS = {
    "an illegal access": ["controls/negative-length-wild-read"],
    "a kernel that spins, 4 s deadline": ["controls/negative-length-hangs"],
    "a host that waits, 10 s deadline": [_WAITS, "--dsv4-timeout=10"],
    "a host that waits, default deadline": [_WAITS],
}


def measure(options: Options) -> None:
    rows = []
    for fault, target in _FAULTS.items():
        whole = _violation(options, *target)
        # With no shrinking a hang still waits out its deadline twice: to see it, and to repeat it.
        bare = _violation(options, *target, "--dsv4-shrink-time=0")
        lengths = [row["length"] for row in (whole.case or {})["steps"][0]]
        rows.append([fault, whole.seconds, bare.seconds, f"{whole.case_origin}, lengths {lengths}"])
    print_table(("Fault", "Seconds", "With no shrinking", "Case"), rows)


def _violation(options: Options, target: str, *arguments: str) -> Result:
    clause = "dsv4/test_topk.py::topk.negative-length"
    (result,) = run_suite(options, f"--dsv4-target={target}", clause, *arguments).results
    if result.kind not in ("hang", "crash"):
        raise SystemExit(f"{target} neither hung nor crashed: {result.outcome} {result.detail}")
    return result
