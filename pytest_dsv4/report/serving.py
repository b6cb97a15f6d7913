"""What an engine runs by default, from the table beside its adapters."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from pytest_dsv4.core.models import Generation
from pytest_dsv4.core.validation import build, require
from pytest_dsv4.report.storage import parse_toml

Phase = Literal["prefill", "decode"]
Platform = Literal["sm90", "sm100", "sm120", "rocm"]
Stage = Literal[
    "metadata", "topk", "router", "attention",
    "indexer", "store", "gather", "slots", "compress", "mhc",
    "projection", "experts", "collective", "engram", "sampling",
]  # fmt: skip

OUT_OF_SCOPE: tuple[Stage, ...] = ("projection", "experts", "collective", "engram", "sampling")
"""Not particular to this model, or too large to check kernel by kernel. No count includes them."""

_ADAPTERS = Path(__file__).parents[1] / "adapters"
_WORDS = (get_args(Generation), get_args(Phase), get_args(Platform))


@dataclass(frozen=True)
class Served:
    """One kernel or metadata builder, in one use."""

    name: str
    stage: Stage
    callers: tuple[str, ...]
    """Each is `file:function`, under the engine's package."""
    runs: tuple[str, ...]
    """Each lists models, phases and platforms, and stands for every mix of them."""
    note: str = ""
    targets: tuple[str, ...] = ()
    why: str = ""
    """The reason that it has no target, though its stage has a contract."""

    def __post_init__(self) -> None:
        for words in map(str.split, self.runs):
            kinds = [[word for word in words if word in kind] for kind in _WORDS]
            whole = all(kinds) and sum(map(len, kinds)) == len(words)
            require(whole, f"{self.name} must run for some models, phases and platforms")

    def runs_in(self, *words: str | None) -> bool:
        """None stands for any."""
        return any({*filter(None, words)} <= {*each.split()} for each in self.runs)


@dataclass(frozen=True)
class Serving:
    release: str
    kernel: list[Served]


def engines() -> list[str]:
    return sorted(table.parent.name for table in _ADAPTERS.glob("*/serving.toml"))


@functools.cache
def serving_of(engine: str) -> Serving:
    return build(Serving, parse_toml((_ADAPTERS / engine / "serving.toml").read_text("utf-8")))
