"""The time that each profile takes on the reference, from the command's start to its end."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import triton

from benchmarks.runs import REFERENCE, Options, Run, run_suite
from benchmarks.tables import print_table

_UNDER_CONDITIONS = (
    ".bounds",
    ".own-memory",
    ".under-load",
    ".huge-workspace",
    "topk.huge-offsets",
    ".unsigned-offsets",
)


def measure(options: Options) -> None:
    on_gpu = options.device == "cuda"
    processes = 1 if on_gpu else options.processes
    runs: dict[str, Run] = {}
    rows = []
    for profile in ("ci",) if on_gpu else ("ci", "smoke"):
        cached = _cached_kernels()
        run = run_suite(options, REFERENCE, f"--dsv4-profile={profile}", processes=processes)
        runs[profile] = run.passed()
        rows.append([profile, processes, run.cases, run.seconds, _cached_kernels() - cached])
    print_table(("Profile", "Processes", "Cases", "Seconds", "Kernels compiled"), rows)
    for profile, run in runs.items():
        _print_shares(profile, run)


def _cached_kernels() -> int:
    """A run that adds none had a warm cache."""
    return len(list(Path(triton.knobs.cache.dir).glob("*/*.cubin")))


def _print_shares(profile: str, run: Run) -> None:
    added = sum(r.seconds for r in run.results if r.clause.endswith(_UNDER_CONDITIONS))
    rest = sum(r.seconds for r in run.results) - added
    print(f"\nAt {profile}, the clauses on memory and load add {added / rest:.0%} to the others.")
    milliseconds: Counter[str] = Counter()
    cases: Counter[str] = Counter()
    for result in run.results:
        milliseconds[result.contract] += round(1000 * result.seconds)
        cases[result.contract] += result.cases
    total = milliseconds.total()
    print_table(
        ("Contract", f"Cases at {profile}", "ms a case", f"Share of {total / 1000:.0f} s"),
        (
            [name, cases[name], spent / cases[name], f"{spent / total:.0%}"]
            for name, spent in milliseconds.most_common()
            if cases[name]
        ),
    )
