"""One Triton kernel, with a program for each token, that packs its slots at the start of a row.

The steps and the launcher share this module because a control is a fresh copy of it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.core.declaring import target

TILE = tl.constexpr(1024)


@triton.jit
def names_an_entry(places: tl.tensor) -> tl.tensor:
    return places >= 0


@triton.jit
def pages_at(cells: tl.tensor, named: tl.tensor, inside: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(cells, mask=named & inside & live, other=0)


@triton.jit
def slots_in(pages: tl.tensor, places: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return pages * page_size + places % page_size


@triton.jit
def append(out: tl.tensor, count: tl.tensor, slots: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Gives the new count."""
    tl.store(out + count + tl.cumsum(kept.to(tl.int32), 0) - 1, slots, mask=kept)
    return count + tl.sum(kept.to(tl.int32), 0)


@triton.jit
def window_of(
    position: tl.tensor, token: tl.tensor, window: tl.tensor, draft_block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Its first position, which may be below 0, and the one after its last."""
    end = position + 1
    if draft_block > 0:
        end = position - token % draft_block + draft_block
    return end - draft_block - window, end


@triton.jit
def _list(
    out: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    page_size: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    named, inside = names_an_entry(places), places // page_size < width
    pages = pages_at(row + places // page_size, named, inside, live)
    return append(out, count, slots_in(pages, places, page_size), named & inside & live)


# One binary serves every shape.
@triton.jit(do_not_specialize=range(9, 19))
def _kernel(
    slots: tl.tensor, counts: tl.tensor, requests: tl.tensor, live: tl.tensor,
    positions: tl.tensor, indices: tl.tensor, block_table: tl.tensor, window_table: tl.tensor,
    window_starts: tl.tensor, slots_stride: tl.tensor, indices_stride: tl.tensor, k: tl.tensor,
    table_stride: tl.tensor, table_width: tl.tensor, window_stride: tl.tensor,
    window_width: tl.tensor, page_size: tl.tensor, window: tl.tensor, draft_block: tl.tensor,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    request, is_live = tl.load(requests + token).to(tl.int64), tl.load(live + token)
    out, count = slots + token * slots_stride, tl.zeros((), tl.int32)
    for start in range(0, k, TILE):
        column = start + tl.arange(0, TILE)
        places = tl.load(indices + token * indices_stride + column, mask=column < k, other=-1)
        row = block_table + request * table_stride
        count = _list(out, count, places, row, table_width, page_size, is_live)
    if window > 0:
        position = tl.load(positions + token).to(tl.int32)
        first, end = window_of(position, token, window, draft_block)
        if window_starts is not None:
            first = tl.maximum(first, tl.load(window_starts + request, mask=is_live, other=0))
        for start in range(tl.maximum(first, 0), end, TILE):
            places = start + tl.arange(0, TILE)
            places = tl.where(places < end, places, -1)
            row = window_table + request * window_stride
            count = _list(out, count, places, row, window_width, page_size, is_live)
    tl.store(counts + token, count)


@target("slots", name="reference/slots", path="Triton, with a program for each token")
def list_slots(
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
    indices: Tensor | None = None,
    positions: Tensor | None = None,
    window: int = 0,
    window_table: Tensor | None = None,
    window_starts: Tensor | None = None,
    draft_block: int = 0,
) -> tuple[Tensor, Tensor]:
    tokens, k = len(requests), 0 if indices is None else indices.shape[1]
    width = k + round_up(window + draft_block, 64)
    slots = torch.full((tokens, width), -1, dtype=torch.int32, device=requests.device)
    counts = torch.empty_like(requests)
    picks = slots if indices is None else indices
    table = block_table if window_table is None else window_table
    if tokens:
        _kernel[(tokens,)](
            slots, counts, requests, live, requests if positions is None else positions, picks,
            block_table, table, window_starts, width, picks.stride(0), k, block_table.stride(0),
            block_table.shape[1], table.stride(0), table.shape[1], page_size, window, draft_block,
        )  # fmt: skip
    return slots, counts
