"""The call that saved tensors stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.contracts.slots.cases import Request, SlotsCase
from pytest_dsv4.core.validation import require

NEEDS = ("requests", "block_table", "page_size", "indices or window")

_BY_TOKEN = ("indices", "lengths", "requests", "positions", "live")
_BY_REQUEST = ("seq_lens", "query_start_loc", "query_start_loc_cpu")


def case_of(saved: Saved) -> Recorded:
    requests, (rows, width) = saved.integers("requests"), saved.shape("block_table", "rows pages")
    tokens, size, window = (
        len(requests),
        saved.number("page_size", int),
        saved.number("window", int, 0),
    )
    k = saved.shape("indices", "tokens k")[1] if "indices" in saved else 0
    ratio = saved.number("compress_ratio", int, 1) if k else 1
    owned = torch.ones(tokens, dtype=torch.bool)
    if "query_start_loc" in saved:
        boundaries = saved.integers("query_start_loc", rows + 1)
        saved.values.setdefault("query_start_loc_cpu", boundaries)
        owned = torch.arange(tokens) < boundaries[-1]
    saved.values.setdefault("live", owned)
    live = saved.integers("live", tokens) != 0
    inside = (requests >= 0) & (requests < rows)
    require(inside[live].all(), f"a live token's request is outside the {rows} rows of block_table")
    require((saved.integers("block_table") >= 0).all(), "block_table holds a negative page")
    saved.need(*["positions"] * bool(window), *["window_table"] * bool(window and k))
    if k and "positions" in saved:
        saved.values.setdefault("lengths", (saved.integers("positions", tokens) + 1) // ratio)
    hazards = Request(1, live=bool(live[owned].all()))
    if k:
        indices = saved.integers("indices", tokens * k).view(tokens, k)[live]
        counts = (indices >= 0).sum(1, keepdim=True)
        if "lengths" in saved:
            counts = saved.integers("lengths", tokens)[live, None]
        is_due = torch.arange(k) < counts
        require(
            (indices[~is_due] == -1).all() or "lengths" not in saved, "an index is past lengths"
        )
        hazards = replace(
            hazards,
            holes="one" if (indices[is_due] < 0).any() else "none",
            past="near" if (indices >= width * size).any() else "none",
            length=min(width * size, max([0, *indices.amax(1).tolist()]) + 1) * ratio,
        )
    like = SlotsCase(
        1 + (not (owned.all() and inside.all())),
        ((hazards,),),
        size,
        width,
        k,
        window,
        ratio,
        has_starts="window_starts" in saved,
        padding="stale" if inside.all() else "far-request",
        shuffled="query_start_loc" not in saved,
    )
    sizes = {"tokens": tokens, "rows": rows, "boundaries": rows + 1}
    sizes["draft_block"] = block = saved.number("draft_block", int, 0)
    require(block >= 0 and tokens % (block or 1) == 0, "draft_block must divide the tokens")
    if like.has_both:
        sizes["window_width"] = saved.shape("window_table", "rows pages")[1]
    case = saved.recorded(Recorded(like, **sizes), tokens // (block or 1), *_BY_TOKEN)
    case.for_capture = None if like.shuffled else ()
    return case


def cut(whole: Recorded, values: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    """The tokens that are left no longer make up whole requests."""
    kept = values | whole.taking(rows, whole.by_row)
    return {name: value for name, value in kept.items() if name not in _BY_REQUEST}
