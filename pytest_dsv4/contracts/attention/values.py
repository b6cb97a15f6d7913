"""The indices, the queries and the sink, and the caches that they name."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pytest_dsv4.contracts.attention import caches
from pytest_dsv4.contracts.attention.cases import WIDTH, AttentionCase, Row
from pytest_dsv4.contracts.attention.oracle import keys_named
from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.harness.run.bits import as_floats, mix, ranks

_WILD = 2**31 - 1
_CHUNK_CELLS = 2**23  # bounds the int64 temporaries


def stage(case: AttentionCase, number: int, staged: Tensors) -> None:
    salt, device = mix(mix(case.seed), number), staged["q"].device
    staged["q"].fill_(math.nan if case.nan_heads else 0)[:, : case.heads] = queries(
        case, salt, device
    )
    if case.sink:
        staged["sink"].fill_(0 if case.nan_heads else -math.inf)[: case.heads] = sink(
            case, salt, device
        )
    for prefix, one in case.caches.items():
        _stage_cache(one, number, mix(salt, 1) if prefix else salt, staged, prefix)


def _stage_cache(case: AttentionCase, number: int, salt: int, staged: Tensors, of: str) -> None:
    """Leaves the oracle `clean_kv`: the cache in bf16, with no junk in it."""
    step, indices, lengths = case.steps[number], staged[f"{of}indices"], staged.get(f"{of}lengths")
    order = _slot_order(case, salt, indices.device) + case.first_slot
    salts = mix(torch.arange(case.tokens, device=indices.device), salt + 5)
    for first, row in enumerate(step[: case.tokens]):
        tokens = slice(first, None, len(step))
        indices[tokens] = _entries(case, row, salts[tokens, None], order)
        if lengths is not None:
            lengths[tokens] = row.length
    clean = caches.cache(case, salt, indices.device)
    staged[f"{of}clean_kv"] = clean.in_bfloat16()
    named = keys_named(indices, lengths, case.slots, case.first_slot)
    unnamed = (~named.any(0) & (case.junk != "none"))[:, None]
    given, nan = clean.with_junk(unnamed), unnamed & (case.junk == "nan")
    if case.page_size:
        pages = staged[f"{of}paged_kv"]
        pages.copy_(caches.in_pages(given, case, nan).view_as(pages))
    else:
        staged["kv"].copy_(given.in_bfloat16()).masked_fill_(nan, math.nan)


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


def queries(case: AttentionCase, salt: int, device: torch.device) -> Tensor:
    """[tokens, heads, 512], exact in e4m3 too. A head is the same however many there are."""
    token = torch.arange(case.tokens, device=device)[:, None, None]
    cell = torch.arange(case.heads * WIDTH, device=device).view(case.heads, WIDTH)
    parts = torch.split(mix(token, salt + 3), max(1, _CHUNK_CELLS // cell.numel()))
    words = ((mix(part + cell) & 0x80700000) | (127 + case.sharpness) << 23 for part in parts)
    q = torch.cat([as_floats(each, torch.bfloat16) for each in words])
    q[:, :, caches.SHARED] = case.shift * 2.0 ** round(math.log2(32 / case.scale))
    return q


def sink(case: AttentionCase, salt: int, device: torch.device) -> Tensor:
    """From -2 to 10, around a row's log-sum-exp. Every seventh head has none."""
    head = torch.arange(case.heads, device=device)
    values = (mix(head, salt + 4) % 768 - 128).float() / 64
    return values.masked_fill(head % 7 == 6, -math.inf)
