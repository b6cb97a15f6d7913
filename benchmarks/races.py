"""How often `topk.under-load` fails at `ci` on the installed FlashInfer, with no pinned case."""

from __future__ import annotations

import statistics
import sys

from benchmarks.catching import search, targets_in
from benchmarks.runs import Options
from benchmarks.tables import print_table

_TARGETS = ("flashinfer/ragged", "flashinfer/page-table")


def measure(options: Options) -> None:
    rows = []
    for target in targets_in("pytest_dsv4.adapters.flashinfer", options.device):
        if target.name not in _TARGETS or options.keyword not in target.name:
            continue
        found = []
        for seed in range(options.seed, options.seed + options.seeds):
            found.append(finding := search(options.device, target, "topk.under-load", seed))
            verdict = finding.verdict
            print(f"seed {seed}, case {finding.cases}: {verdict.detail or 'pass'}", file=sys.stderr)
            if verdict.outcome not in ("pass", "violation"):
                raise SystemExit(f"{target.name} was not checked")
        rates = [rate for each in found if (rate := each.verdict.failure_rate)]
        failed = sum(each.verdict.outcome == "violation" for each in found)
        usual = f"{statistics.median(rates):.0%}" if rates else ""
        cases = sum(each.cases for each in found)
        rows.append([f"{target.name}, {target.keywords.version}", len(found), failed, cases, usual])
    print_table(("Target", "Seeds", "Failed", "Cases", "Median failure rate"), rows)
