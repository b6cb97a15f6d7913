"""The call that saved tensors stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytest_dsv4.contracts.compress.cases import Chunk, CompressCase, Step
from pytest_dsv4.contracts.compress.limits import formats_of, limits_of, needs_a_cache
from pytest_dsv4.contracts.compress.strategies import in_a_cache
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.core.validation import require

NEEDS = ("kv", "positions", "requests", "ratio")

_BY_TOKEN = ("kv", "gate", "positions", "requests")


def case_of(saved: Saved) -> Recorded:
    """A row is a request. The recipe supplies the weights that were not saved, and any cache."""
    (tokens, columns), ratio = saved.shape("kv", "tokens columns"), saved.number("ratio", int)
    if ratio == 1:
        saved.values.setdefault("gate", torch.zeros(tokens, columns))
    saved.need("gate")
    requests, counts = torch.unique_consecutive(
        saved.integers("requests", tokens), return_counts=True
    )
    from_zero = torch.cat([requests[:0], *map(torch.arange, counts.tolist())])
    is_prefill = (requests >= 0).all() and saved.integers("positions", tokens).equal(from_zero)
    why = "a compressor's state cannot be saved"
    require(is_prefill, f"each request's positions must count up from 0, with no padding: {why}")
    like = CompressCase(
        ratio,
        columns // (2 if ratio == 4 else 1),
        (Step("prefill", tuple(map(Chunk, range(len(counts)), counts.tolist()))),),
        max(1, len(counts)),
    )
    if (target := saved.target) and needs_a_cache(target):
        for format in formats_of(target, like.width)[:1]:
            like = in_a_cache(like, target, format, limits_of(target).page_sizes[0])
    if "cos_sin" in saved:
        table = saved.tensor("cos_sin").reshape(saved.shape("cos_sin", "positions 64"))
        require(len(table) >= max(like.reaches, default=0), "a position is outside cos_sin")
        lacking = max(0, like.max_seq_len - len(table))
        saved.values["cos_sin"] = torch.cat(
            (table[: like.max_seq_len], table[:1].repeat(lacking, 1))
        )
    for name in ("requests", "query_start_loc", "slots", "cache"):
        saved.values.pop(name, None)
    case = saved.recorded(Recorded(like, stages_recipe=True), len(counts))
    require(all(each.isfinite().all() for each in case.tensors.values()), "an input is not finite")
    halves = case.tensors["kv"], case.tensors["gate"]
    case.tensors["kv_gate"] = torch.cat(halves, 1)[:, : like.fused_columns]
    return case


def cut(whole: Recorded, values: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    requests = torch.repeat_interleave(torch.tensor(whole.reaches))
    kept, every = torch.isin(requests, torch.tensor(rows)), values | {"requests": requests}
    return every | {name: every[name][kept] for name in _BY_TOKEN}
