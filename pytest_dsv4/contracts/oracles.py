"""What oracles share: one vectorised test, and words and pictures only for the first failure."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from pytest_dsv4.core.errors import Kind, Violation
from pytest_dsv4.core.pictures import Picture, Role, Series, series
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness.run.bits import as_integers, first_true

_MOST_POINTS = 1000
_CELLS_AT_ONCE = 2**26


class Call(NamedTuple):
    """What an oracle is given."""

    case: Any
    step: int
    target: Target
    inputs: dict[str, Tensor]
    """As they were before the call. An optional one that the case lacks is absent."""
    outputs: dict[str, Tensor]
    when: str


class Judged(abc.ABC):
    when: str
    """Which call of the case this was."""

    @property
    def outputs(self) -> dict[str, Tensor]:
        """What counts when bits are compared, unless the kernel is exact. Rows are the batch's."""
        raise NotImplementedError

    @abc.abstractmethod
    def expect_right(self) -> None: ...

    def passes_in_parts(self, by_row: Sequence[str], cells: int) -> bool:
        """False unless the batch is large, and right. `cells` is what a row costs to judge.

        `by_row` names the fields of this dataclass that have a row for each of the batch's.
        """
        fields = {name: rows for name in by_row if (rows := getattr(self, name)) is not None}
        count, at_once = len(fields[by_row[0]]), max(1, _CELLS_AT_ONCE // max(1, cells))
        if count <= at_once:
            return False
        try:
            for first in range(0, count, at_once):
                part = {name: rows[first : first + at_once] for name, rows in fields.items()}
                dataclasses.replace(self, **part).expect_right()  # type: ignore[type-var]
        except Violation:  # the whole batch decides which fault is named
            return False
        return True

    def summary(self) -> Tensor | None:
        """If a step's results can be told apart cheaply: equal ones have the same verdict."""
        return None

    def pictures(self, row: int) -> tuple[Picture, ...]:
        """Of one row, whose result may be anything."""
        return ()

    def expect_same_bits(self, other: Judged, how: str, rows: slice = slice(None)) -> None:
        for name, now in self.outputs.items():
            before, differs = other.outputs[name], torch.zeros_like(now, dtype=torch.bool)
            differs[rows] = as_integers(now[rows]) != as_integers(before[rows])
            seen = functools.partial(self._difference, name, now, before, how)
            self.blame_slot(differs.unsqueeze(-1).flatten(1), seen, "other-bits", "unstable")

    def _difference(
        self, name: str, now: Tensor, before: Tensor, how: str, row: int, at: int
    ) -> str:
        place = [row, *map(int, numpy.unravel_index(at, now.shape[1:]))]
        got, earlier = (f"{each[tuple(place)].item():.10g}" for each in (now, before))
        return f"{name}{place} is {got}, but {earlier} {how}"

    def blame_row(self, bad: Tensor, seen: Callable[[int], str], symptom: str) -> None:
        self.blame_slot(bad[:, None], lambda row, _: seen(row), symptom)

    def blame_slot(
        self, bad: Tensor, seen: Callable[[int, int], str], symptom: str, kind: Kind = "wrong"
    ) -> None:
        if bad.any():
            row, slot = divmod(first_true(bad), bad.shape[1])
            violation = Violation(kind, f"{self.when}row {row}: {seen(row, slot)}", symptom)
            violation.pictures = self.pictures(row)
            raise violation


def points(label: str, role: Role, values: Tensor, mask: Tensor) -> Series:
    """`values` against their positions, where `mask` is set."""
    at = mask.nonzero().flatten()
    shown = at[:: 1 + len(at) // _MOST_POINTS]
    return series(f"{label}: {len(at)}", role, shown.tolist(), values[shown].tolist())


def picture_of_choice(title: str, what: str, values: Tensor, picks: Tensor) -> Picture:
    """Which of `values` were taken. By rank, since they may be an ulp or an infinity apart."""
    picks, k = picks.long(), len(picks)
    inside = (picks >= 0) & (picks < len(values))
    taken = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, picks[inside], True)
    values = values.double().nan_to_num(-torch.inf, torch.inf, -torch.inf)
    ordered = values.sort().values
    better = len(values) - torch.searchsorted(ordered, values, right=True)
    needed = len(values) - torch.searchsorted(ordered, values) <= k
    drawn = (
        points("left", "plain", better + 1, ~taken & ~needed),
        points("taken", "right", better + 1, taken & (better < k)),
        points("taken wrongly", "wrong", better + 1, taken & (better >= k)),
        points("missed", "missed", better + 1, ~taken & needed),
    )
    strays = int((~inside & (picks != -1)).sum())
    title += f", where {strays} of the picks name no {what}" if strays else ""
    return Picture(title, what, f"rank (1 to {k} are due)", drawn)
