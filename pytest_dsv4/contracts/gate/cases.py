"""A gate case: the setting, and what each attention backend of the target model says of itself."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.core.pictures import Cell, Picture
from pytest_dsv4.core.records import Backend
from pytest_dsv4.core.validation import require

MAX_BACKENDS = 16


def bounded_at_least(backend: Backend, max_query_len: int) -> bool:
    high_enough = backend.bound is not None and backend.bound >= max_query_len
    return high_enough and backend.graph_support == "UNIFORM_BATCH"


@dataclass(frozen=True)
class GateCase:
    backends: tuple[Backend, ...]
    max_query_len: int = 2
    enabled: bool = True

    def __post_init__(self) -> None:
        require(
            1 <= len(self.backends) <= MAX_BACKENDS, f"there must be 1 to {MAX_BACKENDS} backends"
        )
        require(all(b.name.isidentifier() for b in self.backends), "a name must be an identifier")
        require(2 <= self.max_query_len <= 64, "max_query_len must be 2 to 64")

    def picture(self) -> Picture:
        able = (b.device_query_lengths and b.graph_support == "ALWAYS" for b in self.backends)
        lines = zip(self.describe().splitlines()[1:], able, strict=True)
        cells = (Cell(line, "right" if is_able else "missed") for line, is_able in lines)
        return Picture("The backends", cells=tuple(cells))

    def describe(self) -> str:
        lines = [f"{'enabled' if self.enabled else 'disabled'}, queries up to {self.max_query_len}"]
        for backend in self.backends:
            lengths = "takes" if backend.device_query_lengths else "does not take"
            bound = "" if backend.bound is None else f", bounded at {backend.bound}"
            lines.append(
                f"{backend.name}: {lengths} device lengths, {backend.graph_support}{bound}"
            )
        return "\n".join(lines)
