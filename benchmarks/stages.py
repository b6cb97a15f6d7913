"""Where the time of a case goes, with drawing and judging in this one process."""

from __future__ import annotations

import contextlib
import functools
import gc
import pkgutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.runs import Options, suite_command
from benchmarks.tables import print_table
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.clauses import Clause, Scope, clauses_of
from pytest_dsv4.core.profiles import PROFILES
from pytest_dsv4.harness.process.in_process import InProcess
from pytest_dsv4.harness.search.generating import seed_for
from pytest_dsv4.harness.search.search import Budget, Search
from pytest_dsv4.plugin.sources import Finder, Request

_DRAWING = "Drawing"
_STAGES = {
    "Buffers": ["contracts.buffers.Buffers.__init__"],
    "Values": ["contracts.buffers.Buffers.stage"],
    "Target": ["harness.run.subject.Subject.call", "harness.run.subject.Subject._drain"],
    "Guards": ["contracts.buffers.check_all"],
    "Capture": ["harness.run.graphs.capture"],
    "Rest": [f"contracts.trial.Trial.{n}" for n in ("__init__", "_call", "plan", "result")],
    "Oracle": ["harness.process.service._run", "contracts.trial.Trial._judged"],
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
    rows = []
    for contract, checks in _checks(runner, options).items():
        for clause, scope in checks * (options.device == "cuda"):  # compiles, and fills the caches
            _search(runner, clause, scope, options.seed)
        gc.freeze()  # as a worker does
        stopwatch = _Stopwatch()
        with contextlib.ExitStack() as patches:
            for name, places in _STAGES.items():
                for place in (f"pytest_dsv4.{place}" for place in places):
                    timed = stopwatch.stage(name)(pkgutil.resolve_name(place))
                    patches.enter_context(mock.patch(place, timed))
            with stopwatch.stage(_DRAWING):
                cases = sum(_search(runner, *check, options.seed) for check in checks)
        spent = [1e3 * stopwatch.seconds[name] / cases for name in (_DRAWING, *_STAGES)]
        rows.append([contract, cases, *spent, sum(spent)])
        print(*rows[-1][:2], *(f"{each:.2f}" for each in rows[-1][2:]), file=sys.stderr)
    print_table(("ms a case", "Cases", _DRAWING, *_STAGES, "All"), rows)


def _checks(runner: InProcess, options: Options) -> dict[str, list[tuple[Clause, Scope]]]:
    """Of each kernel contract's first target."""
    name = options.target or "reference"
    command = suite_command(options, f"--dsv4-target={name}", "--collect-only")
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    checks: dict[str, list[tuple[Clause, Scope]]] = {}
    for target in Finder(runner).find(Request(name, Path.cwd())):
        scope = Scope(target, options.device, "smoke")
        own = [
            (clause, scope)
            for clause in clauses_of(target.contract).values()
            if f"{clause.id}[{target.name}]" in listed and not clause.obstacle(scope)
        ]
        if own and find_kernel(target.contract):
            checks.setdefault(target.contract, own)
    if not checks:
        raise SystemExit(f"-k {options.keyword!r} leaves no check of a kernel")
    return checks


def _search(runner: InProcess, clause: Clause, scope: Scope, seed: int) -> int:
    start = functools.partial(runner.start, scope.target, clause.id)
    cases = PROFILES[scope.profile].cases_for(scope.device, clause)
    search = Search(start, runner.reset, Budget(cases, 0, 0, seed_for(clause.id, seed)))
    finding = search.run(clause.cases(scope), ())
    if finding.verdict.outcome not in ("pass", "not-run"):
        raise SystemExit(f"{clause.id}[{scope.target.name}]: {finding.verdict.detail}")
    return finding.cases
