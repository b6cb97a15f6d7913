"""The call that saved tensors stand for."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from pytest_dsv4.contracts.formats import FORMATS, IndexerFormat
from pytest_dsv4.contracts.indexer import oracle
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.indexer.limits import groups_of
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.validation import require

NEEDS = ("q", "weights", "lengths", "paged_keys or keys")

_BY_ROW = ("q", "q_scales", "weights", "lengths", "row_starts", "block_table")


def case_of(saved: Saved) -> Recorded:
    """A row is a request, where the tokens of each share a row of the table."""
    lengths, q = saved.integers("lengths"), saved.tensor("q")
    require(q.dim() > 2, f"q must be [tokens, heads, width], got {list(q.shape)}")
    tokens, longest = len(lengths), max([0, *lengths.tolist()])
    width = saved.number("max_seq_len", int, max(1, longest))
    require(longest <= width, f"a length of {longest} is past max_seq_len")
    pool, keys, group = None, 0, 1
    if "paged_keys" in saved:
        pool, group = _paged(saved, lengths, width)
        format = pool.format
    else:
        saved.need("key_scales", "row_starts")
        keys, value_bytes = saved.shape("keys", "keys width")
        format, starts = (
            saved.format("format", value_bytes + 4),
            saved.integers("row_starts", tokens),
        )
        inside = (starts >= 0) & (starts + lengths <= keys)
        require(inside.all(), "row_starts and lengths put a row outside keys")
    if FORMATS[format].is_fp4:
        saved.need("q_scales")
    hazards = (longest, max(-8, min([0, *lengths.tolist()])))
    like = IndexerCase(
        tokens // group, q.shape[-2], width, (hazards,), pool, keys, cast(IndexerFormat, format),
        per_request=group, grouped=group > 1,
    )  # fmt: skip
    case = saved.recorded(Recorded(like), tokens // group, *_BY_ROW)
    if not saved.target:
        call = Call(case, 0, cast(Any, None), case.tensors, {}, "")
        used = torch.unique(oracle.slots_in(call, live := oracle.live_in(call))[live])
        parts = (oracle.queries_in(call), case.tensors["weights"], oracle.keys_in(call)[used])
        require(all(part.isfinite().all() for part in parts), "a query, a weight or a key is NaN")
    return case


def _paged(saved: Saved, lengths: Tensor, width: int) -> tuple[Pool, int]:
    """Also how many tokens share a row of the table."""
    pool = saved.pool("paged_keys")
    requests, given = saved.shape("block_table", "requests pages")
    require(requests and len(lengths) % requests == 0, "block_table needs a row for each request")
    table, group = saved.integers("block_table").view(requests, given), len(lengths) // requests
    if saved.target and group not in groups_of(saved.target):
        table, group = table.repeat_interleave(group, 0), 1
    pages, longest = units_for(width, pool.page_size), lengths.view(-1, group).amax(1)
    require(longest.max() <= given * pool.page_size, "a length is past the end of block_table")
    table = torch.nn.functional.pad(table[:, :pages], (0, max(0, pages - given)))
    used = torch.arange(pages) * pool.page_size < longest[:, None]
    pool, renumbered = saved.with_pages("paged_keys", pool, table[used])
    saved.values["block_table"] = table.clamp(max=pool.pages - 1).masked_scatter(used, renumbered)
    return pool, group
