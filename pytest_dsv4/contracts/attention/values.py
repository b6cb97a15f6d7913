"""The indices, cache, queries and sink. Only integers and exact conversions are used.

Every cache value is an e4m3 number times a power of two, so it is exact in both layouts.

In a cache of `spikes`, each slot has one column that is thousands of times the others. With
queries that spread their attention, every key is then a large share of some column of the output,
so one that is missing, wrong or extra shows among thousands.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_dsv4.contracts.attention.cases import DATA_BYTES, FP8_WIDTH, WIDTH, AttentionCase, Row
from pytest_dsv4.contracts.attention.oracle import keys_named
from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.harness.run.bits import as_floats, mix, ranks

_GROUP = 64
_SHARED = WIDTH - 1  # equal in every slot, so that a query can raise all its scores alike
_LARGEST = 0x7E  # 448
_WILD = 2**31 - 1


def stage(case: AttentionCase, number: int, staged: Tensors) -> None:
    """Leaves the oracle `clean_kv`: the cache in bf16, with no junk in it."""
    salt, step, device = mix(mix(case.seed), number), case.steps[number], staged["q"].device
    staged["q"].zero_()[:, : case.heads] = queries(case, salt, device)
    if case.sink:
        staged["sink"].fill_(-math.inf)[: case.heads] = sink(case, salt, device)
    order = _slot_order(case, salt, device)
    salts = mix(torch.arange(case.tokens, device=device), salt + 5)
    for first, row in enumerate(step[: case.tokens]):
        tokens = slice(first, None, len(step))
        staged["indices"][tokens] = _entries(case, row, salts[tokens, None], order)
        if case.lengths:
            staged["lengths"][tokens] = row.length
    clean = cache(case, salt, device)
    staged["clean_kv"] = clean.in_bfloat16()
    named = keys_named(staged["indices"], staged.get("lengths"), case.slots)
    unnamed = ~named.any(0) & (case.junk != "none")
    given, nan = clean.with_junk(unnamed), unnamed & (case.junk == "nan")
    if case.page_size:
        staged["paged_kv"].copy_(given.in_pages(case.page_size, nan).view_as(staged["paged_kv"]))
    else:
        staged["kv"].copy_(given.in_bfloat16().masked_fill(nan[:, None], math.nan))


def _slot_order(case: AttentionCase, salt: int, device: torch.device) -> Tensor:
    """The pool of keys, then the slots that are spared. The two ends lie first or last."""
    slot = torch.arange(case.slots, device=device)
    ends = (slot == 0) | (slot == case.slots - 1)
    return ranks(mix(slot, salt + 6).masked_fill(ends, -1 if case.names_ends else 2**32))


def _entries(case: AttentionCase, row: Row, salts: Tensor, order: Tensor) -> Tensor:
    device = order.device
    entry = torch.arange(case.k, device=device)
    pool = torch.arange(case.pool, device=device)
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


class Cache(NamedTuple):
    codes: Tensor
    """[slots, 512] e4m3 bit patterns, none of them zero or subnormal."""
    exponents: Tensor
    """[slots, 8], one for each group of 64 columns."""

    def with_junk(self, unnamed: Tensor) -> Cache:
        rows = unnamed[:, None]
        return Cache(self.codes.masked_fill(rows, _LARGEST), self.exponents.masked_fill(rows, 0))

    def in_bfloat16(self) -> Tensor:
        exponent = ((self.codes >> 3) & 15) + 120 + self.exponents.repeat_interleave(_GROUP, 1)
        words = (self.codes >> 7) << 31 | exponent << 23 | (self.codes & 7) << 20
        return as_floats(words, torch.bfloat16)

    def in_pages(self, page_size: int, nan: Tensor) -> Tensor:
        """[pages, bytes]: each page's rows of data, then its rows of scales."""
        rope = self.in_bfloat16()[:, FP8_WIDTH:].contiguous().view(torch.uint8)
        data = torch.cat((self.codes[:, :FP8_WIDTH].to(torch.uint8), rope), 1)
        scales = (self.exponents + 127).to(torch.uint8)
        scales[:, -1] = 0xFF  # padding, which would be NaN as a scale
        assert data.shape[1] == DATA_BYTES
        parts = (part.masked_fill(nan[:, None], 0xFF) for part in (data, scales))
        return torch.cat([part.view(len(part) // page_size, -1) for part in parts], 1)


def cache(case: AttentionCase, salt: int, device: torch.device) -> Cache:
    slot = torch.arange(case.slots, device=device)[:, None]
    column = torch.arange(WIDTH, device=device)
    noise = mix(slot * WIDTH + column, salt)
    sign, mantissa = noise & 0x80, (noise >> 8) % 7
    exponents = mix(slot * 8 + column[:8], salt + 2) % 3 - 6
    exponents[:, -1] = -6
    if case.cache == "spikes":
        # Dealt out evenly, and of one size whatever the scale, so that no key hides behind others.
        spike = column == (slot * 193 + salt) % _SHARED
        exponent = torch.where(spike, 9 - exponents.repeat_interleave(_GROUP, 1), 1)
    else:
        exponent = 10 + (noise >> 16) % 5
    codes = sign | exponent << 3 | mantissa
    codes[:, _SHARED] = 15 << 3
    return Cache(codes, exponents)


def queries(case: AttentionCase, salt: int, device: torch.device) -> Tensor:
    """[tokens, heads, 512], exact in e4m3 too. A head is the same however many there are."""
    token = torch.arange(case.tokens, device=device)[:, None, None]
    cell = torch.arange(case.heads * WIDTH, device=device).view(case.heads, WIDTH)
    noise = mix(mix(token, salt + 3) + cell)
    words = (noise & 0x80700000) | (127 + case.sharpness) << 23
    q = as_floats(words, torch.bfloat16)
    q[:, :, _SHARED] = case.shift * 2.0 ** round(math.log2(32 / case.scale))
    return q


def sink(case: AttentionCase, salt: int, device: torch.device) -> Tensor:
    """From -2 to 10, around a row's log-sum-exp. Every seventh head has none."""
    head = torch.arange(case.heads, device=device)
    values = (mix(head, salt + 4) % 768 - 128).float() / 64
    return values.masked_fill(head % 7 == 6, -math.inf)
