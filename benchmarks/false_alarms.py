"""Violations of code that is right: the reference and the legal variants, seed after seed."""

from __future__ import annotations

import itertools
import sys

from benchmarks.runs import REFERENCE, Options, run_suite
from benchmarks.tables import print_table
from pytest_dsv4.report.message import failure_message
from pytest_dsv4.report.results import Result


def measure(options: Options) -> None:
    results: list[Result] = []
    for seed in itertools.count(options.seed):
        arguments = (REFERENCE, "--dsv4-target=variants")
        run = run_suite(options, *arguments, seed=seed, processes=options.processes)
        results += (result for result in run.results if result.outcome != "not-run")
        failed = [f"{r.clause}[{r.target}]" for r in run.results if r.fails_run] or "none"
        progress = f"seed {seed}: {run.cases} cases in {run.seconds:.0f} s, false alarms: {failed}"
        print(progress, file=sys.stderr)
        if not run.cases or sum(result.cases for result in results) >= options.cases:
            break

    def row(family: str) -> list[object]:
        own = [result for result in results if result.target.startswith(f"{family}/")]
        targets, cases = {(r.contract, r.target) for r in own}, sum(r.cases for r in own)
        return [family, len(targets), cases, sum(result.fails_run for result in own)]

    print_table(("Code", "Targets", "Cases", "False alarms"), map(row, ("reference", "variants")))
    if alarms := [failure_message(result) for result in results if result.fails_run]:
        raise SystemExit("\n\n".join(alarms))
