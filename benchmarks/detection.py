"""How often generated cases alone catch each control, beside a conventional test."""

from __future__ import annotations

import importlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.catching import Control, catches
from benchmarks.runs import Options
from benchmarks.tables import print_table
from pytest_dsv4.core.contracts import CONTROLS, REFERENCES
from pytest_dsv4.core.errors import AdapterError, NotRun
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.harness.process import loading

_DEADLINE = 300
_BROKEN_TEST = 3


def measure(options: Options) -> None:
    seeds = range(options.seed, options.seed + options.seeds)
    shares = catches(options, seeds)
    conventionally = conventionally_caught(options, shares.keys())

    def row(label: str, controls: Collection[Control]) -> list[object]:
        counts = [len(shares[control]) for control in controls]
        latest = max((share for control in controls for share in shares[control]), default=1)
        always, usually = counts.count(len(seeds)), len(conventionally & {*controls})
        return [label, len(controls), always, min(counts), f"{latest:.0%}", usually]

    contracts = dict.fromkeys(contract for contract, _ in sorted(shares))
    caught = (f"Caught in all {len(seeds)} seeds", "Fewest seeds", "Latest catch")
    print_table(
        ("Contract", "Controls", *caught, "Conventional"),
        [
            *(row(name, [c for c in shares if c[0] == name]) for name in contracts),
            row("all", shares),
        ],
    )


def conventionally_caught(options: Options, controls: Collection[Control]) -> set[Control]:
    interprets = str(int(options.device == "cpu"))
    os.environ.update(TRITON_INTERPRET=interprets, OPENBLAS_NUM_THREADS="1")
    contracts = {contract for contract, _ in controls}
    right = [t for t in loading.discover(REFERENCES) if t.contract in contracts]
    if failed := _failing([target for target in right if not target.stages], options):
        raise SystemExit(f"the conventional test is wrong: it fails {sorted(failed)}")
    declared = loading.discover(CONTROLS)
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
    from pytest_dsv4.harness.run.subject import Subject

    torch.set_num_threads(1)
    if device == "cpu":
        importlib.import_module("pytest_dsv4.harness.cpu.interpreter").repair()
    try:
        conventional.check(Subject(target, loading.code_of(target), device))
    except (AdapterError, NotRun) as problem:
        print(problem, file=sys.stderr)
        sys.exit(_BROKEN_TEST)
    except Exception:
        print(f"the conventional test fails {target.name}", file=sys.stderr)
        sys.exit(1)
