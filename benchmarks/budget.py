"""How near to its budget a run ends, in one process and in several."""

from __future__ import annotations

from benchmarks.runs import Options, run_suite
from benchmarks.tables import print_table

_SECONDS = 30
_TARGETS = ("reference/persistent", "reference/router", "reference/native")


def measure(options: Options) -> None:
    targets = [f"--dsv4-target={t}" for t in ([options.target] if options.target else _TARGETS)]
    rows = []
    for processes in sorted({1, options.processes}):
        run = run_suite(options, *targets, f"--dsv4-budget={_SECONDS}", processes=processes)
        searched = sum(result.search_seconds for result in run.passed().results) / processes
        rows.append([processes, _SECONDS, searched, run.seconds, run.cases])
    print_table(("Processes", "Budget", "Searched, each", "The whole command", "Cases"), rows)
