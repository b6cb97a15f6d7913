"""Searches for each control's fault under many seeds, with the budget of `ci` and no pinned case.

One worker serves all the seeds of a control: on a GPU, starting one costs more than a search.
"""

from __future__ import annotations

import functools
import multiprocessing
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.runs import Options, suite_command
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.contracts import CONTROLS
from pytest_dsv4.core.profiles import PROFILES
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.harness.process.worker import Worker
from pytest_dsv4.harness.search.generating import seed_for
from pytest_dsv4.harness.search.search import Budget, Finding, Search
from pytest_dsv4.plugin import ids

Control = tuple[str, str]
"""A contract, and a target's name."""

_DEADLINE, _LOAD_DEADLINE = 60, 600


def catches(options: Options, seeds: Sequence[int]) -> dict[Control, list[float]]:
    """For each seed that caught a control, the share of its clause's cases that this took."""
    tasks = []
    for target in _controls(options):
        hangs = target.fault and "hang" in target.fault.kinds  # so its seeds wait side by side
        tasks += [(target, [seed]) for seed in seeds] if hangs else [(target, list(seeds))]
    shares: dict[Control, list[float]] = {}
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        found = pool.map(functools.partial(_search, options.device), *zip(*tasks, strict=True))
        for (target, _), caught in zip(tasks, found, strict=True):
            shares.setdefault((target.contract, target.name), []).extend(caught)
    return shares


def _controls(options: Options) -> list[Target]:
    """Those that `-k` leaves, and that can run on the device."""
    command = suite_command(options, "--dsv4-controls", "-m", "control", "--collect-only")
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    tests = filter(None, (ids.parse(line, Path.cwd()) for line in listed.stdout.splitlines()))
    chosen = {(test.contract, test.target) for test in tests}
    controls = [
        target
        for target in targets_in(CONTROLS, options.device)
        if target.fault
        and (target.contract, target.name) in chosen
        and not find_clause(target.fault.clause).obstacle(Scope(target, options.device, "ci"))
    ]
    if not controls:
        raise SystemExit(f"no control can run:\n{listed.stdout[-1000:]}{listed.stderr}")
    return controls


@functools.cache
def _worker(device: Device) -> Worker:
    return Worker(device, _LOAD_DEADLINE)


def targets_in(source: str, device: Device) -> list[Target]:
    return _worker(device).discover(source).targets


def search(
    device: Device, target: Target, id: str, seed: int, timeout: float = _DEADLINE
) -> Finding:
    """Up to the first failure, which is not shrunk."""
    clause, worker = find_clause(id), _worker(device)
    cases = PROFILES["ci"].cases_for(device, clause)
    budget = Budget(cases, timeout, 0, seed_for(id, seed), confirm=False)
    start = functools.partial(worker.start, target, id)
    return Search(start, worker.reset, budget).run(clause.cases(Scope(target, device, "ci")), ())


def _search(device: Device, target: Target, seeds: Sequence[int]) -> list[float]:
    fault, shares = target.fault, []
    assert fault is not None
    cases = PROFILES["ci"].cases_for(device, find_clause(fault.clause))
    for seed in seeds:
        finding = search(device, target, fault.clause, seed, fault.timeout or _DEADLINE)
        verdict = finding.verdict
        if verdict.kind in fault.kinds and verdict.stage == fault.stage:
            shares.append(finding.cases / cases)
        else:
            print(f"seed {seed} missed {target.name}: {verdict}", file=sys.stderr)
    latest = f"{max(shares, default=1) * cases:.0f} of {cases}"
    print(f"{target.name}: {len(shares)} of {len(seeds)} seeds, by case {latest}", file=sys.stderr)
    return shares
