"""The guarded buffers of one case."""

from __future__ import annotations

import math

import torch

from pytest_dsv4.contracts.attention import values
from pytest_dsv4.contracts.attention.cases import SLOT_BYTES, WIDTH, AttentionCase, Row
from pytest_dsv4.contracts.attention.oracle import keys_named
from pytest_dsv4.harness.run.bits import mix, ranks
from pytest_dsv4.harness.run.guards import Guarded

_WILD = 2**31 - 1


class Buffers:
    def __init__(self, case: AttentionCase, device: torch.device) -> None:
        self.case = case
        self.device = device
        nan, heads = case.junk == "nan", case.given_heads
        shape, stride = (case.tokens, heads, WIDTH), (heads + 48 * case.strided) * WIDTH
        self.q = Guarded("q", shape, torch.bfloat16, device, 448, stride)
        # Margins name a slot that exists: a kernel that reads them must not crash.
        stride = case.k + 64 * case.strided
        self.indices = Guarded("indices", (case.tokens, case.k), torch.int32, device, 0, stride)
        if case.page_size:
            pages = (case.slots // case.page_size, case.page_size, 1, SLOT_BYTES)
            fill = 0xFF if nan else 0x7E
            self.cache = Guarded("paged_kv", pages, torch.uint8, device, fill, case.page_stride)
        else:
            junk = math.nan if nan else 448
            self.cache = Guarded("kv", (case.slots, WIDTH), torch.bfloat16, device, junk)
        self.lengths = self.sink = None
        if case.lengths:
            self.lengths = Guarded("lengths", (case.tokens,), torch.int32, device, 0)
        if case.sink:
            self.sink = Guarded("sink", (heads,), torch.float32, device, 100)
        self.produced = (self.q, self.indices, self.cache)
        self.planned = tuple(filter(None, (self.lengths, self.sink)))
        self.all = (*self.produced, *self.planned)
        self.clean_kv = torch.empty(0)
        """The staged cache in bf16, with no junk in it."""

    def inputs(self) -> dict[str, object]:
        return {
            **dict.fromkeys(("kv", "paged_kv", "lengths", "sink")),
            **{buffer.name: buffer.tensor for buffer in self.all},
            "scale": self.case.scale,
            "device": self.device,
        }

    def stage(self, number: int) -> None:
        """Prepare the inputs of one step. The target sees them once they are published."""
        case, salt = self.case, mix(mix(self.case.seed), number)
        self.q.staged.zero_()[:, : case.heads] = values.queries(case, salt, self.device)
        if self.sink:
            self.sink.staged.fill_(-math.inf)[: case.heads] = values.sink(case, salt, self.device)
        self.stage_rows(number, salt)
        clean = values.cache(case, salt, self.device)
        self.clean_kv = clean.in_bfloat16()
        unnamed = ~self.named().any(0) & (case.junk != "none")
        cache, nan = clean.with_junk(unnamed), unnamed & (case.junk == "nan")
        if case.page_size:
            self.cache.staged.copy_(cache.in_pages(case.page_size, nan).view_as(self.cache.staged))
        else:
            self.cache.staged.copy_(cache.in_bfloat16().masked_fill(nan[:, None], math.nan))

    def stage_rows(self, number: int, salt: int) -> None:
        step, order = self.case.steps[number], self._slot_order(salt)
        salts = mix(torch.arange(self.case.tokens, device=self.device), salt + 5)
        for first, row in enumerate(step[: self.case.tokens]):
            tokens = slice(first, None, len(step))
            self.indices.staged[tokens] = self._entries(row, salts[tokens, None], order)
            if self.lengths:
                self.lengths.staged[tokens] = row.length

    def named(self) -> torch.Tensor:
        """[tokens, slots]: whether the staged row has this slot as a key."""
        lengths = self.lengths.staged if self.lengths else None
        return keys_named(self.indices.staged, lengths, self.case.slots)

    def _slot_order(self, salt: int) -> torch.Tensor:
        """The pool of keys, then the slots that are spared. The two ends lie first or last."""
        slot = torch.arange(self.case.slots, device=self.device)
        ends = (slot == 0) | (slot == self.case.slots - 1)
        return ranks(mix(slot, salt + 6).masked_fill(ends, -1 if self.case.names_ends else 2**32))

    def _entries(self, row: Row, salts: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        case = self.case
        entry = torch.arange(case.k, device=self.device)
        pool = torch.arange(case.pool, device=self.device)
        chance = mix(salts + pool)
        if case.names_ends:
            chance[:, :2] = -1
        keys = order[ranks(chance)]
        holes = row.length - row.keys
        if row.holes == "scattered":
            place = ranks(mix(salts + entry, 1).masked_fill(entry >= row.length, 2**32)).argsort()
        else:
            gap = {"trailing": row.keys, "leading": 0, "middle": row.keys // 2}[row.holes]
            place = torch.where(entry < gap, entry, entry - holes)
            place = place.masked_fill((entry >= gap) & (entry < gap + holes), case.k)
            place = place.expand(len(salts), -1)
        entries = keys.gather(1, place.clamp(max=case.pool - 1)).where(place < row.keys, -1)
        spared = order[case.pool + entry % (case.slots - case.pool)]
        past = {"minus-one": -1, "unnamed": spared, "wild": _WILD - entry}[row.past]
        return entries.where(entry < row.length, past)  # type: ignore[call-overload,no-any-return]
