"""How often generated cases alone catch each control, beside a conventional test."""

from __future__ import annotations

import importlib
import itertools
import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.runs import Options, run_suite
from benchmarks.tables import print_table
from pytest_dsv4.core.contracts import Device
from pytest_dsv4.core.errors import AdapterError, NotRun
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness import loading

Control = tuple[str, str]
"""A contract, and a target's name."""

_DEADLINE = 300
_BROKEN_TEST = 3


def measure(options: Options) -> None:
    caught: Counter[Control] = Counter()
    for seed in range(options.seed, options.seed + options.seeds):
        run = run_suite(
            options,
            *("--dsv4-controls", "--dsv4-no-pinned", "--dsv4-shrink-time=0", "-m", "control"),
            seed=seed,
            processes=options.processes,
        )
        ran = [result for result in run.results if result.outcome != "not-run"]
        caught.update({(r.contract, r.target): int(not r.fails_run) for r in ran})
        missed = [result.target for result in ran if result.fails_run]
        print(f"seed {seed}: {run.seconds:.0f} s, missed {missed or 'none'}", file=sys.stderr)
    conventionally = conventionally_caught(options, caught.keys())

    def row(label: str, controls: Collection[Control]) -> list[object]:
        counts = [caught[control] for control in controls]
        always, usually = counts.count(options.seeds), len(conventionally & {*controls})
        return [label, len(controls), always, min(counts), usually]

    contracts = dict.fromkeys(contract for contract, _ in sorted(caught))
    print_table(
        ("Contract", "Controls", f"Caught in all {options.seeds} seeds", "Fewest", "Conventional"),
        [
            *(row(name, [c for c in caught if c[0] == name]) for name in contracts),
            row("all", caught),
        ],
    )


def conventionally_caught(options: Options, controls: Collection[Control]) -> set[Control]:
    interprets = str(int(options.device == "cpu"))
    os.environ.update(TRITON_INTERPRET=interprets, OPENBLAS_NUM_THREADS="1")
    contracts = {contract for contract, _ in controls}
    right = [t for t in loading.discover("pytest_dsv4.reference") if t.contract in contracts]
    if failed := _failing([target for target in right if not target.stages], options):
        raise SystemExit(f"the conventional test is wrong: it fails {sorted(failed)}")
    declared = loading.discover("pytest_dsv4.controls")
    return _failing([t for t in declared if (t.contract, t.name) in controls], options)


def _failing(targets: Sequence[Target], options: Options) -> set[Control]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.conventional", "triton.language"])

    def fails(target: Target) -> bool:
        """In a process of its own. A hang or a crash counts as a catch."""
        child = context.Process(target=_test, args=(target, options.device))
        child.start()
        child.join(_DEADLINE)
        child.kill()
        child.join()
        if child.exitcode == _BROKEN_TEST:
            raise SystemExit(f"the conventional test cannot call {target.name}")
        return child.exitcode != 0

    with ThreadPoolExecutor(options.processes) as pool:
        return {(t.contract, t.name) for t in itertools.compress(targets, pool.map(fails, targets))}


def _test(target: Target, device: Device) -> None:
    import torch

    from benchmarks import conventional
    from pytest_dsv4.harness.subject import Subject

    torch.set_num_threads(1)
    if device == "cpu":
        importlib.import_module("pytest_dsv4.harness.interpreter").repair()
    try:
        conventional.check(Subject(target, loading.code_of(target), device))
    except (AdapterError, NotRun) as problem:
        print(problem, file=sys.stderr)
        sys.exit(_BROKEN_TEST)
    except Exception:
        print(f"the conventional test fails {target.name}", file=sys.stderr)
        sys.exit(1)
