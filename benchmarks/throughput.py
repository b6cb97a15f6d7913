"""Top-k cases a second in one process, beside those of another commit on the same clauses."""

from __future__ import annotations

from pathlib import Path

from benchmarks.runs import Options, run_suite
from benchmarks.tables import print_table
from pytest_dsv4.report.results import Result


def measure(options: Options) -> None:
    runs = {"this commit": _checks(options, None)}
    if options.against:
        other = runs[options.against.name] = _checks(options, options.against)
        shared = {clause: r for clause, r in runs["this commit"].items() if clause in other}
        runs["this commit, on those clauses"] = shared
    rows = []
    for label, checks in runs.items():
        cases, seconds = (sum(getattr(r, n) for r in checks.values()) for n in ("cases", "seconds"))
        rows.append([label, len(checks), cases, seconds, cases / seconds])
    print_table(("Run", "Clauses", "Cases", "Seconds", "Cases a second"), rows)


def _checks(options: Options, checkout: Path | None) -> dict[str, Result]:
    """Those that pass, less the first, in whose time the target loads."""
    target = options.target or "reference/persistent"
    arguments = (f"--dsv4-target={target}", "-m", "required", "--dsv4-shrink-time=0")
    if options.device == "cuda":  # compiles the target's kernels, and the harness's
        run_suite(options, *arguments, "--dsv4-profile=smoke", checkout=checkout)
    results = run_suite(options, *arguments, checkout=checkout).results
    return {r.clause: r for r in [r for r in results if r.cases][1:] if r.outcome == "pass"}
