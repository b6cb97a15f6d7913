"""Where the time of a top-k case goes, with drawing and judging in this one process."""

from __future__ import annotations

import contextlib
import functools
import gc
import pkgutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

from benchmarks.runs import REFERENCE, Options, suite_command
from benchmarks.tables import print_table
from pytest_dsv4.core.clauses import Clause, Scope, clauses_of
from pytest_dsv4.core.contracts import REFERENCES
from pytest_dsv4.core.profiles import PROFILES
from pytest_dsv4.harness.process.in_process import InProcess
from pytest_dsv4.harness.search.rounds import seed_for
from pytest_dsv4.harness.search.search import Budget, Search

_DRAWING = "drawing the case"
_STAGES = {
    "making guarded buffers": ["contracts.buffers.Buffers.__init__"],
    "making scores": ["contracts.buffers.Buffers.stage"],
    "calling the target": [
        "harness.run.subject.Subject.call",
        "harness.run.subject.Subject._drain",
    ],
    "checking guards": ["contracts.buffers.check_all"],
    "the oracle": [
        f"contracts.topk.oracle.Selection.expect_{what}"
        for what in ("exact", "exact_or_in_range", "ties_to", "same_bits")
    ],
    "capturing graphs": ["harness.run.graphs.capture"],
    "the rest of the worker": ["harness.process.service.Service.judge"],
}


class _Stopwatch:
    """Gives each moment to the innermost stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = 0.0

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._lap()
        self._open.append(name)
        try:
            yield
        finally:
            self._lap()
            self._open.pop()

    def _lap(self) -> None:
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now


def measure(options: Options) -> None:
    runner = InProcess(options.device)
    checks = _checks(runner, options)
    for clause, scope in checks:  # compiles, and fills the caches
        _search(runner, clause, scope, options.seed)
    gc.freeze()  # as a worker does
    stopwatch = _Stopwatch()
    with contextlib.ExitStack() as patches:
        for name, places in _STAGES.items():
            for place in (f"pytest_dsv4.{place}" for place in places):
                timed = stopwatch.stage(name)(pkgutil.resolve_name(place))
                patches.enter_context(mock.patch(place, timed))
        with stopwatch.stage(_DRAWING):
            cases = sum(_search(runner, clause, scope, options.seed) for clause, scope in checks)
    spent = {name: stopwatch.seconds[name] for name in (_DRAWING, *_STAGES)}
    spent[f"all, over {cases:,} cases"] = total = sum(spent.values())
    print_table(
        ("Stage", "ms a case", "Share"),
        ([name, 1e3 * each / cases, f"{each / total:.0%}"] for name, each in spent.items()),
    )


def _checks(runner: InProcess, options: Options) -> list[tuple[Clause, Scope]]:
    command = suite_command(options, REFERENCE, "--collect-only")
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    targets = runner.discover(REFERENCES).targets
    checks = [
        (clause, scope)
        for scope in (Scope(target, options.device, "ci") for target in targets)
        for clause in clauses_of("topk").values()
        if f"{clause.id}[{scope.target.name}]" in listed and not clause.obstacle(scope)
    ]
    if not checks:
        raise SystemExit(f"-k {options.keyword!r} leaves no top-k check")
    return checks


def _search(runner: InProcess, clause: Clause, scope: Scope, seed: int) -> int:
    start = functools.partial(runner.start, scope.target, clause.id)
    cases = PROFILES["ci"].cases_for(scope.device, clause.weight)
    search = Search(start, runner.reset, Budget(cases, 0, 0, seed_for(clause.id, seed)))
    finding = search.run(clause.cases(scope), clause.pinned(scope))
    if finding.verdict.outcome != "pass":
        raise SystemExit(f"{clause.id}[{scope.target.name}]: {finding.verdict.detail}")
    return finding.cases
