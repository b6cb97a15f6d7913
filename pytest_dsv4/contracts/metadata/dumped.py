"""The call that saved tensors stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pytest_dsv4.contracts.metadata.cases import BLOCK_SIZE, Batch, MetadataCase
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.core.validation import require

NEEDS = ("seq_lens", "query_start_loc")

_DERIVED = ("query_start_loc_cpu", "num_tokens")


def case_of(saved: Saved) -> Recorded:
    """A row is a request."""
    lengths = tuple(saved.integers("seq_lens").tolist())
    saved.values.setdefault("query_start_loc_cpu", saved.tensor("query_start_loc"))
    queries, on_host = (
        _queries(saved, f"query_start_loc{of}", len(lengths)) for of in ("", "_cpu")
    )
    depth = saved.number("max_query_len", int, max((1, *queries, *on_host)))
    tokens = saved.number("num_tokens", int, sum(queries))
    batch = Batch(lengths, queries, tokens, depth, None if on_host == queries else on_host)
    takes_table = not saved.target or "block_table" in saved.target.features
    has_table = takes_table and "block_table" in saved
    width = saved.shape("block_table", "requests blocks")[1] if has_table else 0
    next_n = saved.number("next_n", int, depth if depth <= 8 else 1)
    like = MetadataCase(
        next_n,
        len(lengths),
        max(1, tokens),
        (batch,),
        saved.number("compress_ratio", int, 1),
        width,
        width,
        saved.number("block_size", int, BLOCK_SIZE),
        prefills=depth > next_n,
    )
    if not width and saved.target and "block_table" in saved.target.keywords.requires:
        width = max(1, like.blocks_for(max(lengths)))
        like = replace(like, table_width=width, table_stride=width)
    for name in ("seq_lens", "query_start_loc", "query_start_loc_cpu"):
        del saved.values[name]  # the recipe holds them, and a batch to capture on
    case = saved.recorded(Recorded(like, stages_recipe=True), len(lengths), "block_table")
    case.for_capture = ()
    return case


def cut(whole: Recorded, values: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    batch = whole.steps[0]
    queries = torch.tensor([0, *(batch.queries[row] for row in rows)])
    kept = {name: value for name, value in values.items() if name not in _DERIVED}
    kept |= {"seq_lens": [batch.lengths[row] for row in rows], "query_start_loc": queries.cumsum(0)}
    kept |= {"next_n": whole.next_n, "max_query_len": batch.max_query_len}
    if batch.uniform:
        kept["num_tokens"] = len(rows) * batch.max_query_len
    return kept | whole.taking(rows, whole.by_row)


def _queries(saved: Saved, name: str, requests: int) -> tuple[int, ...]:
    starts = saved.integers(name, requests + 1)
    require(starts[0] == 0, f"{name} must begin with 0")
    return tuple(starts.diff().tolist())
