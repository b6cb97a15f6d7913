"""How an oracle reports: one vectorised test, and the words only for the first failure."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_dsv4.core.errors import Kind, Violation
from pytest_dsv4.harness.bits import first_true


class Judged:
    when: str
    """Which call of the case this was."""

    def blame_row(
        self, bad: torch.Tensor, seen: Callable[[int], str], kind: Kind = "wrong"
    ) -> None:
        self.blame_slot(bad[:, None], lambda row, _: seen(row), kind)

    def blame_slot(
        self, bad: torch.Tensor, seen: Callable[[int, int], str], kind: Kind = "wrong"
    ) -> None:
        if bad.any():
            row, slot = divmod(first_true(bad), bad.shape[1])
            raise Violation(kind, f"{self.when}row {row}: {seen(row, slot)}")
