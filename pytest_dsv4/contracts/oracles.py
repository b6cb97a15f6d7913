"""How an oracle reports: one vectorised test, and words and pictures only for the first failure."""

from __future__ import annotations

import abc
from collections.abc import Callable

import torch

from pytest_dsv4.core.errors import Kind, Violation
from pytest_dsv4.core.pictures import Picture, Role, Series, series
from pytest_dsv4.harness.run.bits import first_true

_MOST_POINTS = 1000


class Judged(abc.ABC):
    when: str
    """Which call of the case this was."""

    @abc.abstractmethod
    def pictures(self, row: int) -> tuple[Picture, ...]:
        """Of one row, whose result may be anything."""

    def blame_row(
        self, bad: torch.Tensor, seen: Callable[[int], str], kind: Kind = "wrong"
    ) -> None:
        self.blame_slot(bad[:, None], lambda row, _: seen(row), kind)

    def blame_slot(
        self, bad: torch.Tensor, seen: Callable[[int, int], str], kind: Kind = "wrong"
    ) -> None:
        if bad.any():
            row, slot = divmod(first_true(bad), bad.shape[1])
            violation = Violation(kind, f"{self.when}row {row}: {seen(row, slot)}")
            violation.pictures = self.pictures(row)
            raise violation


def points(label: str, role: Role, values: torch.Tensor, mask: torch.Tensor) -> Series:
    """`values` against their positions, where `mask` is set."""
    at = mask.nonzero().flatten()
    shown = at[:: 1 + len(at) // _MOST_POINTS]
    return series(f"{label}: {len(at)}", role, shown.tolist(), values[shown].tolist())


def picture_of_choice(title: str, what: str, values: torch.Tensor, picks: torch.Tensor) -> Picture:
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
