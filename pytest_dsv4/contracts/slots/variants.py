"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.slots.reference import list_slots

variant = functools.partial(mutants.variant, "slots")

Listed = tuple[Tensor, Tensor]


def mapped(places: Tensor, table: Tensor, requests: Tensor, live: Tensor, page_size: int) -> Tensor:
    """Reads cell 0 of row 0 for whatever names nothing."""
    named = (places >= 0) & (places // page_size < table.shape[1]) & live[:, None]
    pages = table[(requests * live)[:, None], places * named // page_size]
    return (pages * page_size + places % page_size).where(named, -1).int()


@variant("holes-stay-in-place")
def in_torch(
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
    indices: Tensor | None = None,
    positions: Tensor | None = None,
    window: int = 0,
    window_table: Tensor | None = None,
) -> Listed:
    """The window comes first, newest first, and the count is always the whole row's."""
    lists = []
    if window and positions is not None:
        places = positions[:, None] - torch.arange(window, device=positions.device)
        table = block_table if window_table is None else window_table
        lists.append(mapped(places, table, requests, live, page_size))
    if indices is not None:
        lists.append(mapped(indices, block_table, requests, live, page_size))
    slots = torch.cat(lists, 1)
    return slots, torch.full_like(requests, slots.shape[1])


@variant("junk-past-the-count")
class JunkPastTheCount:
    """Builds on the host's time, into the first columns of a buffer that it keeps."""

    def __init__(self, num_tokens: int, window: int, device: torch.device) -> None:
        self._slots = torch.zeros(num_tokens, window + 256, dtype=torch.int32, device=device)
        self._counts = torch.zeros(num_tokens, dtype=torch.int32, device=device)

    def plan(
        self,
        requests: Tensor,
        block_table: Tensor,
        page_size: int,
        live: Tensor,
        positions: Tensor,
        window: int,
        window_starts: Tensor | None,
        draft_block: int,
    ) -> None:
        batch = (requests, block_table, page_size, live, None, positions, window, None)
        slots, counts = list_slots(*batch, window_starts, draft_block)
        self._slots[:, : slots.shape[1]] = slots.where(slots >= 0, 2**31 - 1)
        self._counts.copy_(counts)

    def __call__(self) -> Listed:
        return self._slots[:, :-64], self._counts


@variant("every-entry-by-request", converted=True)
def every_entry_by_request(
    lengths: Tensor, k: int, query_start_loc: Tensor, block_table: Tensor, page_size: int
) -> Listed:
    """Takes no indices, and so lists all that a token sees: in order, and in int64."""
    token, entry = (torch.arange(size, device=lengths.device) for size in (len(lengths), k))
    requests = (query_start_loc[1:] <= token[:, None]).sum(1)
    live = token < query_start_loc[-1]
    slots = mapped(entry[None], block_table, requests, live, page_size)
    return slots.long(), lengths.long() * live
