"""The share of one-token changes to the engines' own Triton kernels that `ci` catches."""

from __future__ import annotations

import fnmatch
import functools
import multiprocessing
import random
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutation.host import INVALID, SURVIVED, UNREACHED, Host
from benchmarks.runs import Options
from benchmarks.tables import print_table
from pytest_dsv4.core.validation import build
from pytest_dsv4.report.storage import parse_toml

_LIST = Path(__file__).with_name("kernels.toml")


@dataclass(frozen=True)
class Unobservable:
    why: str
    mutants: tuple[str, ...]
    """Names, or globs of them."""


@dataclass(frozen=True)
class Kernel:
    target: str
    mutants: int
    """How many are drawn."""
    unseen: bool = False
    unobservable: tuple[Unobservable, ...] = ()

    def excuses(self, mutant: str) -> bool:
        globs = (glob for each in self.unobservable for glob in each.mutants)
        return any(fnmatch.fnmatchcase(mutant, glob) for glob in globs)


def listed_kernels() -> list[Kernel]:
    return [build(Kernel, each) for each in parse_toml(_LIST.read_text("utf-8"))["kernel"]]


def measure(options: Options) -> None:
    kernels = [each for each in listed_kernels() if re.search(options.target or "", each.target)]
    context = multiprocessing.get_context("spawn")
    with context.Pool(options.processes, maxtasksperchild=1) as pool:
        fates = pool.map(functools.partial(_fates, seed=options.seed), kernels, chunksize=1)
    counts = {kernel: count(kernel, each) for kernel, each in zip(kernels, fates, strict=True)}
    rows = [(kernel.target, each) for kernel, each in counts.items()]
    for label, unseen in (("those that the suite was mended on", False), ("the unseen", True)):
        if group := [each for kernel, each in counts.items() if kernel.unseen == unseen]:
            rows.append((label, [sum(column) for column in zip(*group, strict=True)]))
    print_table(
        ("Kernel", "Mutants", "Cannot run", "Cannot be observed", "Caught", "Missed", "Score"),
        [[label, sum(n), *n, f"{n[2] / max(1, n[2] + n[3]):.1%}"] for label, n in rows],
    )


def count(kernel: Kernel, fates: dict[str, str]) -> list[int]:
    """Those that cannot run, cannot be observed, were caught, and were missed."""
    alive = [mutant for mutant, fate in fates.items() if fate in (SURVIVED, UNREACHED)]
    missed = [mutant for mutant in alive if not kernel.excuses(mutant)]
    for mutant in missed:
        print(f"missed on {kernel.target}: {mutant} ({fates[mutant]})")
    invalid = [*fates.values()].count(INVALID)
    return [invalid, len(alive) - len(missed), len(fates) - len(alive) - invalid, len(missed)]


def _fates(kernel: Kernel, seed: int) -> dict[str, str]:
    host, fates = Host(kernel.target, seed), {}
    if not host.lines:
        raise RuntimeError(f"{kernel.target} ran no Triton kernel of its engine")
    # Drawn by name, so that a function which only some seeds reach displaces few others.
    for mutant in sorted(host.lines, key=lambda n: random.Random(n).random())[: kernel.mutants]:
        fates[mutant] = host.fate(mutant)
        print(f"{kernel.target}: {mutant}: {fates[mutant]}", file=sys.stderr)
    return fates
