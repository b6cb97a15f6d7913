"""The call that saved tensors stand for."""

from __future__ import annotations

from dataclasses import replace

import torch

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.gather.cases import GatherCase, Request
from pytest_dsv4.contracts.gather.oracle import tokens_due
from pytest_dsv4.contracts.intervals import LEAST_NORMAL
from pytest_dsv4.contracts.paging import slots_at
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.core.validation import require

NEEDS = ("cache", "block_table", "lengths")


def case_of(saved: Saved) -> Recorded:
    pool, (requests, width) = saved.pool("cache"), saved.shape("block_table", "requests pages")
    counts = lengths = saved.integers("lengths", requests)
    if saved.target and "gather_lengths" in saved.target.keywords.requires:
        saved.values.setdefault("gather_lengths", lengths)
    if "gather_lengths" in saved:
        counts = saved.integers("gather_lengths", requests)
    require((lengths <= width * pool.page_size).all(), "a length is past the end of block_table")
    table, ends = saved.integers("block_table").view(requests, width), torch.arange(1, width + 1)
    used = ends * pool.page_size > (lengths - counts)[:, None]
    used &= ((ends - 1) * pool.page_size < lengths[:, None]) & (counts[:, None] > 0)
    pool, pages = saved.with_pages("cache", pool, table[used])
    table = table.clamp(max=pool.pages - 1).masked_scatter(used, pages)
    saved.values["block_table"] = table
    batch = tuple(map(Request, lengths.tolist(), (lengths - counts).tolist()))
    like = GatherCase(
        pool,
        requests,
        (batch or (Request(0),),),
        gather_lengths="gather_lengths" in saved,
        least_table_width=width,
        wild_entries=bool((table < 0).any()),
        offset=saved.number("offset", int, 0),
    )
    case = saved.recorded(Recorded(like), requests, "block_table", "lengths", "gather_lengths")
    tokens = tokens_due(like, case.tensors)
    slots = torch.unique(slots_at(table, tokens.clamp(min=0), pool.page_size)[tokens >= 0])
    held = records.records_in(case.tensors["cache"], pool.layout)[slots]
    sizes = records.decode(held, pool.layout).abs()
    if sizes.isnan().any() or ((sizes > 0) & (sizes < LEAST_NORMAL)).any():
        case.like = replace(like, contents="nan" if sizes.isnan().any() else "subnormal")
    return case
