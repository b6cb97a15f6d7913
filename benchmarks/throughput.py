"""Top-k cases a second, beside the ceiling: Hypothesis drawing the GPU's cases for no target."""

from __future__ import annotations

import time

from benchmarks.runs import Options, run_suite
from benchmarks.tables import print_table
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.profiles import PROFILES
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.search.search import Budget, Search

_TARGETS = ("--dsv4-target=reference/per-row", "--dsv4-target=reference/persistent")


def measure(options: Options) -> None:
    if options.device == "cuda":  # fills the compile cache
        run_suite(options, *_TARGETS, "--dsv4-profile=smoke", processes=options.processes)
    rows = [("Hypothesis alone", *_hypothesis_alone(options.seed))]
    for processes in sorted({1, options.processes}):
        run = run_suite(options, *_TARGETS, processes=processes).passed()
        rows.append((f"-n {processes}, the whole command", run.cases, run.seconds))
        in_checks = sum(result.seconds for result in run.results) / processes
        rows.append((f"-n {processes}, the checks alone", run.cases, in_checks))
    print_table(
        ("Run", "Cases", "Seconds", "Cases a second"),
        ([label, cases, seconds, cases / seconds] for label, cases, seconds in rows),
    )


def _hypothesis_alone(seed: int) -> tuple[int, float]:
    from pytest_dsv4.contracts.topk.reference import per_row

    scope, cases = Scope(declared(per_row), "cuda", "ci"), 0
    clauses = [clause for clause in clauses_of("topk").values() if not clause.obstacle(scope)]
    started = time.perf_counter()
    for clause in clauses:
        budget = Budget(PROFILES["ci"].cases_for("cuda", clause.weight), 1, 0, seed)
        search = Search(lambda case, timeout: lambda: Verdict("pass"), lambda: None, budget)
        cases += search.run(clause.cases(scope), ()).cases
    return cases, time.perf_counter() - started
