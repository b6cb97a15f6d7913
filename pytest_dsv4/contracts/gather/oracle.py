"""One result is right: each token's record, decoded in float64 and rounded once."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from pytest_dsv4.contracts import paging, records
from pytest_dsv4.contracts.gather.cases import GatherCase
from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.harness.run.bits import first_true


def tokens_due(case: GatherCase, inputs: dict[str, Tensor]) -> Tensor:
    """[requests, rows]: the position of the token that each row of `out` takes, or -1."""
    lengths = inputs["lengths"].long()[:, None]
    counts = inputs.get("gather_lengths", inputs["lengths"]).long()[:, None]
    nth = torch.arange(case.rows, device=lengths.device) - case.offset
    return (lengths - counts + nth).where((nth >= 0) & (nth < counts), -1)


def may_write(case: GatherCase, step: int, staged: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"out": tokens_due(case, staged)[:, :, None] >= 0}


class Gathered(Judged):
    def __init__(self, call: Call) -> None:
        self.when, self.out, self._pool = call.when, call.outputs["out"], call.case.pool
        self._records = records.records_in(call.inputs["cache"], self._pool.layout)
        self.tokens = tokens_due(call.case, call.inputs)
        self.live = self.tokens >= 0
        table, size = call.inputs["block_table"], self._pool.page_size
        slots = paging.slots_at(table, self.tokens.clamp(min=0), size) - self._pool.first_slot
        self._slots = slots.where(self.live, 0)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"out": self.out}

    @cached_property
    def due(self) -> Tensor:
        """In the shape of `out`. Only the `live` rows mean anything."""
        distinct, which = self._slots.unique(return_inverse=True)
        return self._decoded(self._records[distinct])[which]

    @cached_property
    def _wrong(self) -> Tensor:
        """-0 equals 0. A NaN must stay visible, and an infinity will do for that."""
        right = (self.out == self.due) | self.due.isnan() & ~self.out.isfinite()
        return ~right & self.live[:, :, None]

    def expect_right(self) -> None:
        wrong = self._wrong.any(2)
        if wrong.any():
            request, row = divmod(first_true(wrong), wrong.shape[1])
            symptom, seen = self._diagnosis(request, row)
            where = f"out[{request}, {row}] is for token {int(self.tokens[request, row])}"
            text = f"{where}, in {self._place(int(self._slots[request, row]))}, but {seen}"
            self.blame_row(wrong.any(1), lambda _: text, symptom)

    def pictures(self, row: int) -> tuple[Picture, ...]:
        counts = self._wrong[row].sum(1)
        right = points("right", "right", counts, self.live[row] & (counts == 0))
        drawn = (right, points("wrong", "wrong", counts, counts > 0))
        return (Picture(f"Request {row}", "row of out", "wrong columns", drawn),)

    def _diagnosis(self, request: int, row: int) -> tuple[str, str]:
        got, due, wrong = self.out[request, row], self.due[request, row], self._wrong[request, row]
        if got.isnan().all():
            return "unwritten", "it is all NaN, as before the call"
        same = (self._decoded(self._records) == got).all(1)
        if got.any() and same.any():
            return "other-slot", f"it holds the record in {self._place(first_true(same))}"
        at = first_true(wrong)
        first = f"column {at} is {got[at].item():.9g}, not {due[at].item():.9g}"
        return "value", f"{first}; {int(wrong.sum())} of its {len(wrong)} columns are wrong"

    def _decoded(self, held: Tensor) -> Tensor:
        return records.decode(held, self._pool.layout).to(self.out.dtype)

    def _place(self, slot: int) -> str:
        page, place = divmod(self._pool.first_slot + slot, self._pool.page_size)
        return f"place {place} of page {page}"


judge = Gathered
