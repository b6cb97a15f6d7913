"""Judges one call's scores against float64, within a bound derived in docs/indexer.md."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_dsv4.contracts import paging, records
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.indexer.limits import limits_of
from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.pictures import Picture

_BFLOAT16, _FLOAT32 = 2.0**-8, 2.0**-24
_CUTS = 136  # in one dot product: 128 products, and each of four accumulators on its way in and out
_CUT = {"exact": 0, "fine": 2.0**-23, "ordinary": 2.0**-13}  # of the largest addend


def queries_in(call: Call) -> Tensor:
    q, layout = call.inputs["q"].view(torch.uint8), call.case.layout
    if layout.is_fp4:
        return records.decode(torch.cat((q, call.inputs["q_scales"]), 2), layout)
    return records.value_of(q, layout.element)


def keys_in(call: Call) -> Tensor:
    """[slots, 128]."""
    inputs, layout = call.inputs, call.case.layout
    if "paged_keys" in inputs:
        return records.decode(records.records_in(inputs["paged_keys"], layout), layout)
    parts = (inputs[name].view(torch.uint8).view(-1, size) for name, size in _parts(call.case))
    return records.decode(torch.cat(tuple(parts), 1), layout)


def _parts(case: IndexerCase) -> tuple[tuple[str, int], ...]:
    return ("keys", case.layout.value_bytes), ("key_scales", case.layout.scale_bytes)


def slots_in(call: Call, live: Tensor) -> Tensor:
    """Of each live column, counted from the first that the case holds."""
    column, pool = torch.arange(live.shape[1], device=live.device), call.case.pool
    if pool is None:
        return (call.inputs["row_starts"][:, None] + column) * live
    table = call.inputs["block_table"].repeat_interleave(call.case.next_n, 0) - pool.first_page
    return paging.slots_at(table, column.expand_as(live), pool.page_size) * live


def live_in(call: Call) -> Tensor:
    """[tokens, the longest length]: which columns count."""
    lengths = call.inputs["lengths"]
    return torch.arange(max([0, *lengths.tolist()]), device=lengths.device) < lengths[:, None]


def scores_due(call: Call) -> tuple[Tensor, Tensor]:
    """The scores, and how far from them a kernel may be. Both are 0 past a length."""
    live, lengths = live_in(call), call.inputs["lengths"].tolist()
    q, keys, slots = queries_in(call), keys_in(call), slots_in(call, live)
    weights, rounded = call.inputs["weights"].double(), limits_of(call.target).bfloat16
    due, bound = torch.zeros(2, *live.shape, dtype=torch.float64, device=live.device)
    at_once = max(1, (2**18 if live.is_cuda else 2**13) // max(1, live.shape[1]))
    for first in range(0, len(live), at_once):
        rows = slice(first, first + at_once)
        part = rows, slice(max(0, *lengths[rows]))
        due[part], bound[part] = _scores(
            q[rows], weights[rows, None], keys[slots[part]], call.case.values, rounded
        )
    return due.where(live, 0), bound.where(live, 0)


def _scores(
    q: Tensor, weights: Tensor, keys: Tensor, values: str, rounded: Collection[str]
) -> tuple[Tensor, Tensor]:
    dots = q @ keys.mT
    due, heads = weights @ dots.relu(), q.shape[1]
    slack = torch.zeros_like(dots)
    if cut := _CUT[values]:
        largest_addend = (q.abs() @ keys.abs().mT + dots.abs()) / 2
        slack = (_CUTS * cut * largest_addend).minimum((dots + _CUTS * cut * largest_addend).relu())
    roundings = ("dots" in rounded) + 2 * ("products" in rounded) + heads * ("sums" in rounded)
    relative = (1 + _BFLOAT16) ** roundings * (1 + _FLOAT32) ** (heads + 2 if cut else 0) - 1
    bound = weights.abs() @ (slack + relative * (dots.relu() + slack))
    bound += _BFLOAT16 * ("scores" in rounded) * (due.abs() + bound)
    return due[:, 0], bound[:, 0]


def judge(call: Call) -> Scored:
    case, scores = call.case, call.outputs["scores"]
    if scores.dim() != 2 or len(scores) != case.tokens or scores.shape[1] < case.max_seq_len:
        due = f"({case.tokens}, {case.max_seq_len} or more)"
        seen = f"{call.when}scores has shape {tuple(scores.shape)}, not {due}"
        raise Violation("wrong", seen, "shape")
    lengths = call.inputs["lengths"].clone()
    return Scored(scores[:, : case.max_seq_len], lengths, *scores_due(call), case.masked, call.when)


@dataclass
class Scored(Judged):
    scores: Tensor
    lengths: Tensor
    due: Tensor
    bound: Tensor
    masked: bool
    when: str = ""

    @property
    def live(self) -> Tensor:
        return torch.arange(self.scores.shape[1], device=self.scores.device) < self.lengths[:, None]

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"scores": self.scores.where(self.live, 0)}

    @property
    def error(self) -> Tensor:
        """As wide as the longest row."""
        return (self.outputs["scores"][:, : self.due.shape[1]].double() - self.due).abs()

    def expect_right(self) -> None:
        beyond = ~(self.error <= self.bound)

        def seen(row: int, column: int) -> str:
            got, due, bound = (float(t[row, column]) for t in (self.scores, self.due, self.bound))
            return (
                f"column {column} is {got:.9g}, not {due:.9g}{f' within {bound:.2g}' * (bound > 0)}"
                f"; {int(beyond[row].sum())} of its {int(self.lengths[row])} columns are wrong"
            )

        def unmasked(row: int, column: int) -> str:
            got, length = float(self.scores[row, column]), int(self.lengths[row])
            return f"its length is {length}, but column {column} is {got:.9g}, not -inf"

        # One symptom: a column that was never written holds anything, finite or not.
        self.blame_slot(beyond, seen, "wrong-score")
        if self.masked:
            self.blame_slot(~self.live & (self.scores != -math.inf), unmasked, "tail-not-masked")

    def pictures(self, row: int) -> tuple[Picture, ...]:
        error = self.error[row]
        live, inside = self.live[row, : len(error)], error <= self.bound[row]
        drawn = (
            points("right", "right", error, live & inside),
            points("wrong", "wrong", error, live & ~inside),
        )
        return (Picture(f"Token {row}", "column", "error", drawn),)
