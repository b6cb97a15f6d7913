"""A case that is no recipe: one call's inputs, which somebody saved from a real run."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pytest_dsv4.core.pictures import Cell, Picture
from pytest_dsv4.core.validation import require

MAX_ROWS = 32768


@dataclass(frozen=True)
class Dump:
    path: str
    count: int
    """Of its rows, tokens or requests."""
    kept: tuple[int, ...] | None = None
    """Those that the target gets, if not all."""

    def __post_init__(self) -> None:
        require(0 <= self.count <= MAX_ROWS, f"a call has {MAX_ROWS} rows at most")
        inside = all(0 <= row < self.count for row in self.kept or ())
        require(inside and self.kept != (), "kept must list some of the rows")

    def describe(self) -> str:
        if self.kept is None:
            return f"the whole of {self.path}, {self.count} row{'s' * (self.count != 1)}"
        listed = textwrap.shorten(", ".join(map(str, self.kept)), 200, placeholder=" ...")
        which = f"row{'s' * (len(self.kept) > 1)} {listed}"
        return f"{which} of the {self.count} in {self.path}, numbered from 0 below"

    def picture(self) -> Picture:
        rows = (self.kept or range(self.count))[:64]
        return Picture("The rows", cells=tuple(Cell(str(row)) for row in rows))

    def smallest(self, fails: Callable[[Dump], bool]) -> Dump:
        """By delta debugging: one part of the rows, or all but one, in ever smaller parts."""
        rows, case = self.kept or tuple(range(self.count)), self
        size = len(rows) // 2
        while size:
            smaller = (replace(self, kept=kept) for kept in _fewer(rows, size))
            if found := next(filter(fails, smaller), None):
                rows, case = found.kept or rows, found
                size = min(size, len(rows) // 2)
            else:
                size //= 2
        return case


def _fewer(rows: tuple[int, ...], size: int) -> Iterator[tuple[int, ...]]:
    starts = range(0, len(rows), size)
    yield from (rows[start : start + size] for start in starts)
    yield from (rows[:start] + rows[start + size :] for start in starts)
