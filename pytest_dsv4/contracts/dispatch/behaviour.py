"""How the importable FlashInfer behaves, in terms in which a release and a stub can be compared."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_dsv4.contracts.dispatch import stubs
from pytest_dsv4.contracts.dispatch.cases import Shape
from pytest_dsv4.contracts.dispatch.oracle import NOTHING, REAL, Served

TABLE_MODULE = "flashinfer.mla._sparse_mla_sm120"
TABLE = "_DECODE_DSV4_DISPATCH"
QUERY = "supported_sparse_mla_sm120_configs"

_GRID = list(itertools.product(range(260), (0, 1, 64, 128, 192, 256, 512, 640, 1024, 2048, 4096)))


def served_now() -> Served:
    """What the table itself admits. Nothing, if it cannot be asked."""
    try:
        module = importlib.import_module(TABLE_MODULE)
        table = getattr(module, TABLE)
        form = "pairs" if isinstance(table, set | frozenset) else "envelope"
        served = Served(form, lambda *pair: pair in table, int(module._DECODE_MAX_TOKENS))
        served.has(8, 512)
    except Exception:
        return NOTHING
    return served


def behaviour() -> dict[str, object]:
    def module() -> Any:
        return importlib.import_module(TABLE_MODULE)

    def table() -> Any:
        return getattr(module(), TABLE)

    def config() -> Any:
        return getattr(importlib.import_module("flashinfer.mla"), QUERY)()["dsv4"]

    def admitted(has: Callable[[int, int], object]) -> set[tuple[int, int]]:
        return {pair for pair in _GRID if has(*pair)}

    def admitted_by(container: Any) -> set[tuple[int, int]]:
        return admitted(lambda *pair: pair in container)

    probes: dict[str, Callable[[], object]] = {
        "importing the module": lambda: bool(module()),
        "iteration": lambda: set(table()),
        "membership": lambda: admitted_by(table()),
        "membership of NumPy integers": lambda: (np.int64(8), np.int64(512)) in table(),
        "min_topk": lambda: table().min_topk,
        "_DECODE_MAX_TOKENS": lambda: module()._DECODE_MAX_TOKENS,
        "_DECODE_MAX_HEADS": lambda: module()._DECODE_MAX_HEADS,
        "the public query": lambda: admitted(config().supports_decode),
        "the public query's heads": lambda: set(config().supported_num_heads()),
        "the public query's limits": lambda: (
            config().max_num_tokens,
            config().max_num_heads,
            config().min_topk,
            [config().supports_decode(8, 512, num_tokens=tokens) for tokens in (64, 65)],
        ),
    }
    return {name: _attempt(probe) for name, probe in probes.items()}


def _attempt(probe: Callable[[], object]) -> object:
    try:
        return probe()
    except Exception as problem:
        # Missing because FlashInfer cannot be imported here is not missing from the release.
        foreign = isinstance(problem, ImportError) and "flashinfer" not in (problem.name or "")
        return f"raises {type(problem).__name__}" + (f" ({problem})" if foreign else "")


def nearest_stub() -> tuple[str, list[str]]:
    """The stub of a real shape that differs least from the importable FlashInfer, and how."""
    actual, differences = behaviour(), {}
    for shape in REAL:
        with stubs.flashinfer_from(stubs.folder_of(shape)):
            pairs = {name: (actual[name], value) for name, value in behaviour().items()}
        differences[shape] = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def distance(shape: Shape) -> tuple[int, int]:
        pairs = differences[shape].values()
        sets = (len(a ^ b) for a, b in pairs if isinstance(a, set) and isinstance(b, set))
        return len(pairs), sum(sets)

    nearest = min(differences, key=distance)
    return nearest, [f"{name}: {_contrast(*pair)}" for name, pair in differences[nearest].items()]


def _contrast(actual: object, expected: object) -> str:
    if isinstance(actual, set) and isinstance(expected, set):
        sides = {"has also": actual - expected, "lacks": expected - actual}
        return ", and ".join(f"{verb} {_brief(items)}" for verb, items in sides.items() if items)
    return f"{_brief(actual)}, where the stub {_brief(expected)}"


def _brief(value: object, most: int = 4) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, set):
        return f"gives {value!r}"
    listed = ", ".join(sorted(map(repr, value), key=lambda text: (len(text), text))[:most])
    return f"{{{listed}{f', and {len(value) - most} more' if len(value) > most else ''}}}"
