"""The time that each profile takes on the reference, from the command's start to its end."""

from __future__ import annotations

import sys
import tempfile
from collections import Counter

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
    # On a GPU the figure is for one process, and the first run fills the compile cache.
    on_gpu = options.device == "cuda"
    processes = 1 if on_gpu else options.processes
    profiles = {"ci, cold cache": "ci", "ci": "ci"} if on_gpu else {"ci": "ci", "smoke": "smoke"}
    runs: dict[str, Run] = {}
    with tempfile.TemporaryDirectory() as cache:
        for label, profile in profiles.items():
            runs[label] = run_suite(
                options,
                *(REFERENCE, f"--dsv4-profile={profile}"),
                processes=processes,
                environment={"TRITON_CACHE_DIR": cache},
            ).passed()
            print(f"{label}: {runs[label].seconds:.0f} s", file=sys.stderr)
    print_table(
        ("Profile", "Processes", "Cases", "Seconds"),
        ([label, processes, run.cases, run.seconds] for label, run in runs.items()),
    )
    for profile in dict.fromkeys(profiles.values()):
        _print_shares(profile, runs[profile])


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
