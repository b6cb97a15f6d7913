"""Compares the slots that attention would see with those that each token should."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.pictures import Picture


def places_of(call: Call) -> dict[str, Tensor]:
    """By the name of their table: each token's indices and its window, with -1 for none."""
    case, given = call.case, call.inputs
    places = {"block_table": given["indices"].long()} if case.k else {}
    if case.window:
        newest, width = given["positions"], case.window
        if block := case.draft_block:
            token = torch.arange(case.tokens, device=newest.device)
            newest, width = newest[token - token % block] + block - 1, width + block
        window = newest[:, None] - torch.arange(width, device=newest.device)
        first = given["window_starts"][_rows(call), None] if case.has_starts else 0
        places["window_table" if case.k else "block_table"] = window.where(window >= first, -1)
    return places


def due_slots(call: Call) -> Tensor:
    """One for each place, or -1."""
    size, lists = call.case.page_size, []
    for name, places in places_of(call).items():
        table = call.inputs[name].long()
        named = call.inputs["live"][:, None] & (places >= 0) & (places < table.shape[1] * size)
        pages = table[_rows(call)[:, None], places * named // size]
        lists.append((pages * size + places % size).where(named, -1))
    return torch.cat(lists, 1)


def _rows(call: Call) -> Tensor:
    return call.inputs["requests"].long() * call.inputs["live"]


def judge(call: Call) -> Listed:
    return Listed(call, due_slots(call), call.outputs["slots"], call.outputs["counts"], call.when)


@dataclass
class Listed(Judged):
    call: Call
    due: Tensor
    slots: Tensor
    counts: Tensor
    when: str

    @cached_property
    def seen(self) -> Tensor:
        column = torch.arange(self.slots.shape[1], device=self.slots.device)
        return self.slots.long().where(column < self.counts.long()[:, None], -1)

    def expect_right(self) -> None:
        if self.slots.dim() != 2 or len(self.slots) != len(self.due):
            seen = f"slots has shape {tuple(self.slots.shape)}, for {len(self.due)} tokens"
            raise Violation("wrong", self.when + seen, "shape")
        width, counts = self.slots.shape[1], self.counts.long()
        self.blame_row(
            (counts < 0) | (counts > width),
            lambda row: f"its count is {counts[row]}, and its row has {width} entries",
            "count",
        )
        most = max(width, self.due.shape[1])
        seen, due = (
            torch.nn.functional.pad(slots, (0, most - slots.shape[1]), value=-1).sort().values
            for slots in (self.seen, self.due)
        )
        wrong = (seen != due).any(1)
        if wrong.any():
            symptom, text = self._explain(int(wrong.nonzero()[0]))
            self.blame_row(wrong, lambda _: text, symptom)

    def expect_same_bits(self, other: Judged, how: str, rows: slice = slice(None)) -> None:
        """The order is free, but attention sums in it: a chain that repeats needs it to repeat."""
        assert isinstance(other, Listed)
        differs = torch.zeros_like(self.seen, dtype=torch.bool)
        differs[rows] = self.seen[rows] != other.seen[rows]

        def seen(row: int, at: int) -> str:
            return f"entry {at} is {self.seen[row, at]}, but {other.seen[row, at]} {how}"

        self.blame_slot(differs, seen, "other-bits", "unstable")

    def _explain(self, row: int) -> tuple[str, str]:
        seen, due = ([s for s in slots[row].tolist() if s != -1] for slots in (self.seen, self.due))
        sizes = f"attention sees {len(seen)} slots, and {len(due)} are due"
        if not self.call.inputs["live"][row]:
            return "padding", f"the token is not live, but attention sees {len(seen)} slots"
        missing, extra = sorted({*due} - {*seen}), sorted({*seen} - {*due})
        if extra and extra[0] < 0:
            return "negative-slot", f"{extra[0]} is neither a slot nor -1; {sizes}"
        if missing:
            slot = f"slot {missing[0]}, of {self._place(row, missing[0])},"
            if extra:
                return "wrong-slot", f"{slot} is missing, and slot {extra[0]} is not due; {sizes}"
            if {*missing} <= {*self.slots[row].tolist()}:
                return "cut-off", f"{slot} stands past the count of {self.counts[row]}; {sizes}"
            return "missing-slot", f"{slot} is missing; {sizes}"
        if extra:
            return "extra-slot", f"slot {extra[0]} is not due; {sizes}"
        slot = next(slot for slot in due if seen.count(slot) != due.count(slot))
        return "repeated-slot", f"slot {slot} is listed {seen.count(slot)} times; {sizes}"

    def _place(self, row: int, slot: int) -> str:
        at = self.due[row].tolist().index(slot)
        place = torch.cat(list(places_of(self.call).values()), 1)[row, at]
        return f"{'index' if at < self.call.case.k else 'position'} {place}"

    def pictures(self, row: int) -> tuple[Picture, ...]:
        seen, due = self.seen[row], self.due[row]
        drawn = (
            points("right", "right", seen, (seen != -1) & torch.isin(seen, due)),
            points("not due", "wrong", seen, (seen != -1) & ~torch.isin(seen, due)),
            points("missing", "missed", due, (due != -1) & ~torch.isin(due, seen)),
        )
        return (Picture(f"The slots of token {row}", "entry", "slot", drawn),)
