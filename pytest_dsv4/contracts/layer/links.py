"""Puts a stage's result into the shape of the next one's input. It runs inside the graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.layer.cases import picked_from
from pytest_dsv4.contracts.slots.cases import SlotsCase

if TYPE_CHECKING:
    from torch import Tensor


def fitted(rows: Tensor, width: int, fill: int) -> Tensor:
    result = rows.new_full((len(rows), width), fill)
    result[:, : rows.shape[1]] = rows[:, :width]
    return result


def positions(entries: Tensor, case: SlotsCase) -> Tensor:
    return entries * case.compress_ratio - 1


def listed(slots: Tensor, counts: Tensor, case: AttentionCase) -> Tensor:
    """In their order, and then -1: a mapper may leave holes, and anything past the count."""
    column = slots.new_ones(slots.shape[1]).cumsum(0) - 1
    slots = slots.masked_fill(column >= counts[:, None], -1)
    order = (slots < 0).int().argsort(dim=1, stable=True)
    return fitted(slots.gather(1, order), picked_from(case).k, -1)


def counted(counts: Tensor, case: AttentionCase) -> Tensor:
    return counts.clamp(max=picked_from(case).k)
