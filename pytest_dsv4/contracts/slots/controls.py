"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.slots import reference
from pytest_dsv4.contracts.slots.reference import list_slots
from pytest_dsv4.contracts.slots.variants import Listed, in_torch, mapped

control = functools.partial(mutants.control, "slots", of=list_slots)


# Faults in the mapping of indices


@control("table-row-of-the-token", "indices")
def table_row_of_the_token(
    indices: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    rows = torch.arange(len(live), dtype=torch.int32, device=live.device) % len(block_table)
    return list_slots(rows, block_table, page_size, live, indices)


@control("index-zero-is-none", "short-rows", step="names_an_entry")
@triton.jit
def index_zero_is_none(places: tl.tensor) -> tl.tensor:
    return places > 0


@control("minus-one-is-mapped", "short-rows")
def minus_one_is_mapped(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int
) -> Listed:
    """As in Python, -1 is then the last of the table's places."""
    pages = block_table[requests[:, None], indices // page_size]
    return pages * page_size + indices % page_size, torch.full_like(requests, indices.shape[1])


@control("minus-one-is-offset", "holes")
def minus_one_is_offset(
    indices: Tensor, lengths: Tensor, requests: Tensor, block_table: Tensor, page_size: int
) -> Listed:
    """Indexes the slots of all requests in one row, where -1 falls to the request before."""
    within = torch.arange(page_size, dtype=torch.int32, device=indices.device)
    gathered = (block_table[:, :, None] * page_size + within).flatten(1)
    places = indices + requests[:, None] * gathered.shape[1]
    slots = gathered.flatten()[places].where(places >= 0, -1)
    return slots, lengths.clamp(max=indices.shape[1])


@control("counts-without-packing", "holes", step="append")
@triton.jit
def counts_without_packing(
    out: tl.tensor, count: tl.tensor, slots: tl.tensor, kept: tl.tensor
) -> tl.tensor:
    tl.store(out + count + tl.arange(0, reference.TILE), slots, mask=kept)
    return count + tl.sum(kept.to(tl.int32), 0)


@control("each-tile-starts-the-row", "long-rows", step="append", features="indices")
@triton.jit
def each_tile_starts_the_row(
    out: tl.tensor, count: tl.tensor, slots: tl.tensor, kept: tl.tensor
) -> tl.tensor:
    return count + reference.append(out, 0, slots, kept)


@control("last-page-for-what-is-past", "past-the-table")
def last_page_for_what_is_past(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    inside = indices.clamp(max=block_table.shape[1] * page_size - 1)
    return list_slots(requests, block_table, page_size, live, inside)


@control("one-index-past-the-table", "past-the-table")
def one_index_past_the_table(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    """Its bound has `<=` for `<`."""
    end = block_table.shape[1] * page_size
    wider = torch.nn.functional.pad(block_table, (0, 1))
    return list_slots(requests, wider, page_size, live, indices.where(indices <= end, -1))


@control("reads-past-the-table", "past-the-table", "crash", step="pages_at")
@triton.jit
def reads_past_the_table(
    cells: tl.tensor, named: tl.tensor, inside: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Its result is right, since the slot is dropped afterwards."""
    return tl.load(cells, mask=named & live, other=0)


# Faults in the window


@control("window-one-too-long", "window", step="window_of")
@triton.jit
def window_one_too_long(
    position: tl.tensor, token: tl.tensor, window: tl.tensor, draft_block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Its row has room for 128, so the token loses its own position."""
    first = tl.maximum(position - window, 0)
    return first, tl.minimum(position + 1, first + window)


@control("window-one-too-short", "window", step="window_of")
@triton.jit
def window_one_too_short(
    position: tl.tensor, token: tl.tensor, window: tl.tensor, draft_block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return reference.window_of(position, token, window - 1, draft_block)


@control("129-keys-at-position-128", "window")
def slides_one_token_late(
    positions: Tensor,
    window: int,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
) -> Listed:
    first = (positions - window + 1) * (positions > window)
    places = first[:, None] + torch.arange(window + 64, device=positions.device)
    return list_slots(
        requests, block_table, page_size, live, places.where(places <= positions[:, None], -1).int()
    )


@control("window-of-the-last-token", "several-tokens")
def window_of_the_last_token(
    seq_lens: Tensor,
    window: int,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
) -> Listed:
    return list_slots(requests, block_table, page_size, live, None, seq_lens[requests] - 1, window)


@control("window-starts-one-early", "window-starts", requires="window_starts")
def window_starts_one_early(
    positions: Tensor,
    window: int,
    window_starts: Tensor,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
) -> Listed:
    batch = (requests, block_table, page_size, live, None, positions, window)
    return list_slots(*batch, window_starts=window_starts - 1)


@control("drafts-push-the-window", "draft-block", step="window_of")
@triton.jit
def drafts_push_the_window(
    position: tl.tensor, token: tl.tensor, window: tl.tensor, draft_block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    _, end = reference.window_of(position, token, window, draft_block)
    return end - window, end


@control("window-after-all-of-k", "one-list", requires="window_table")
def window_after_all_of_k(
    indices: Tensor,
    positions: Tensor,
    window: int,
    window_table: Tensor,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
) -> Listed:
    """Joins the two rows, and adds their counts."""
    picks, picked = list_slots(requests, block_table, page_size, live, indices)
    recent, kept = list_slots(requests, window_table, page_size, live, None, positions, window)
    return torch.cat((picks, recent), 1), picked + kept


# Faults with padding


@control("trusts-padding-rows", "padding-tokens")
def trusts_padding_rows(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    """Right as long as a padding token's row is all -1."""
    return list_slots(requests, block_table, page_size, torch.ones_like(live), indices)


@control("live-tokens-come-first", "dead-requests")
def live_tokens_come_first(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    first = torch.arange(len(live), device=live.device) < live.sum()
    return list_slots(requests, block_table, page_size, first, indices)


@control("reads-the-table-for-padding", "stale-requests", "crash", step="pages_at")
@triton.jit
def reads_the_table_for_padding(
    cells: tl.tensor, named: tl.tensor, inside: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Its result is right, since the slots are dropped afterwards."""
    return tl.load(cells, mask=named & inside, other=0)


# Faults that need a size


@control("pages-of-64-or-more", "page-sizes", step="slots_in")
@triton.jit
def pages_of_64_or_more(pages: tl.tensor, places: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return pages * tl.maximum(page_size, 64) + places % page_size


@control("slots-in-float32", "long-contexts", step="slots_in")
@triton.jit
def slots_in_float32(pages: tl.tensor, places: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return reference.slots_in(pages.to(tl.float32), places, page_size).to(tl.int32)


@control("indices-in-16-bits", "long-contexts")
def indices_in_16_bits(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    return list_slots(requests, block_table, page_size, live, indices.short().int())


@control("256-tokens-for-each-request", "prefill-tokens")
def no_loop_over_tokens(
    indices: Tensor, requests: Tensor, query_start_loc: Tensor, block_table: Tensor, page_size: int
) -> Listed:
    place = torch.arange(len(requests), device=requests.device) - query_start_loc[requests]
    return in_torch(requests, block_table, page_size, place < 256, indices)


@control("requests-in-8-bits", "many-requests")
def requests_in_8_bits(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    return in_torch(requests % 256, block_table, page_size, live, indices)


# Faults in buffers, graphs and streams


class _OfIndices:
    def __call__(
        self, indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
    ) -> Listed:
        return self.finish(*list_slots(requests, self.table(block_table), page_size, live, indices))

    def table(self, block_table: Tensor) -> Tensor:
        return block_table

    def finish(self, slots: Tensor, counts: Tensor) -> Listed:
        return slots, counts


@control("table-taken-as-contiguous", "strides")
class TableTakenAsContiguous(_OfIndices):
    def table(self, block_table: Tensor) -> Tensor:
        return block_table.as_strided(block_table.shape, (block_table.shape[1], 1))


@control("reshapes-no-tokens", "no-tokens", "exception")
class ReshapesNoTokens(_OfIndices):
    def finish(self, slots: Tensor, counts: Tensor) -> Listed:
        return slots.reshape(len(slots), -1), counts


@control("slots-in-int64", "result-form")
class SlotsInInt64(_OfIndices):
    def finish(self, slots: Tensor, counts: Tensor) -> Listed:
        return slots.long(), counts


@control("keeps-an-earlier-count", "reused-buffers")
class KeepsAnEarlierCount(_OfIndices):
    """A token with no slot returns early, and writes nothing."""

    def __init__(self, num_tokens: int, k: int, device: torch.device) -> None:
        self._slots = torch.zeros(num_tokens, k, dtype=torch.int32, device=device)
        self._counts = torch.zeros(num_tokens, dtype=torch.int32, device=device)

    def finish(self, slots: Tensor, counts: Tensor) -> Listed:
        self._slots.copy_(slots.where(counts[:, None] > 0, self._slots))
        return self._slots, self._counts.copy_(counts.where(counts > 0, self._counts))


@control("table-moves", "graph-replay")
class TableMoves(_OfIndices):
    def __init__(self) -> None:
        self._tables: list[Tensor] = []  # freed memory would make the fault a matter of luck

    def plan(self, block_table: Tensor) -> None:
        self._tables.append(block_table.clone())

    def table(self, block_table: Tensor) -> Tensor:
        return self._tables[-1]


@control("maps-in-place", "leaves-inputs", "stray-write")
def maps_in_place(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    indices.copy_(mapped(indices, block_table, requests, live, page_size))
    return indices, torch.full_like(requests, indices.shape[1])


@control("maps-on-the-default-stream", "current-stream", devices="cuda")
def maps_on_the_default_stream(
    indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
) -> Listed:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return list_slots(requests, block_table, page_size, live, indices)


MEMORY_FAULTS = memory_faults.controls_of(list_slots, "block_table")
