"""Times kernels inside CUDA graphs, side by side."""

from __future__ import annotations

import importlib.util
import statistics
from collections.abc import Callable, Mapping

from triton.testing import do_bench_cudagraph

from benchmarks.tables import print_table

Calls = Mapping[str, Callable[[], object]]
"""By the contender's name."""


def require_peer(package: str) -> None:
    if not importlib.util.find_spec(package):
        raise SystemExit(f"the peer is {package}, which is not installed")


def compare(calls_by_shape: Mapping[str, Calls]) -> None:
    """Prints the median microseconds for one call."""
    times: dict[str, list[float]] = {}
    for calls in calls_by_shape.values():
        for name, call in calls.items():
            times.setdefault(name, []).append(1000 * do_bench_cudagraph(call, return_mode="median"))
    print_table(
        ("Microseconds", *calls_by_shape, "Geometric mean"),
        ([name, *row, statistics.geometric_mean(row)] for name, row in times.items()),
    )
