"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.router.controls import (
    AlternatingTies,
    Routed,
    appended,
    highest_of_the_best,
    in_torch,
    load_then_wait,
    variant,
    without_padding,
)

highest_ties = variant(
    "router-highest-ties", ties="highest", repeatable=True, produced_bias=True, step="best_expert"
)(highest_of_the_best)

# Legal for a bias that is a weight of the model.
bias_first = variant(
    "bias-first", experts=384, dtypes="float32", bias_dtypes="float32", step="first_load"
)(load_then_wait)


@variant("router-changing-ties", experts=256, dtypes="float32", bias_dtypes="float32")
class ChangingTies(AlternatingTies):
    """Legal as long as it claims nothing."""


@variant("fast-maths", experts=384, ties="lowest", step="sqrt_softplus")
@triton.jit
def fast_maths(x: tl.tensor) -> tl.tensor:
    """As inexact as an honest router gets: `exp2` of a rounded product, and no `log1p`."""
    small = tl.exp2(tl.abs(x) * -1.4426950408889634)
    rounded = 1 + small
    lost = small - (rounded - 1)
    return tl.sqrt(tl.where(x < 0, 0, x) + (tl.log(rounded) + lost / rounded))


@variant("float64-router", ties="lowest", repeatable=True, produced_bias=True, converted=True)
def float64_router(
    logits: Tensor, bias: Tensor, top_k: int, scale: float, live_rows: Tensor | None
) -> Routed:
    """No Triton, NaN first, worst first, int64 ids, and the 1e-20 of V4.1."""
    scores = torch.nn.functional.softplus(logits.double(), threshold=40).sqrt()
    ids = (scores + bias).argsort(dim=1, descending=True, stable=True)[:, :top_k].flip(1)
    taken = scores.gather(1, ids)
    weights = taken / (taken.sum(1, keepdim=True) + 1e-20) * scale
    if live_rows is None:
        return weights, ids
    live = torch.arange(len(logits), device=logits.device)[:, None] < live_rows
    return weights.where(live, 0), ids.where(live, -1)


@variant("torch-router")
def torch_router(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    token_ids: Tensor | None,
    hash_table: Tensor | None,
) -> Routed:
    """The model's own few lines, with whatever ties `torch.topk` takes."""
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    ids = (scores + bias).topk(top_k).indices if hash_table is None else hash_table[token_ids]
    taken = scores.gather(1, ids.long())
    return taken * (scale / (taken.sum(1, keepdim=True) + 1e-20)), ids


@variant("clamps-token-ids", shared_experts=1)
def clamps_token_ids(
    logits: Tensor, input_ids: Tensor, hash_table: Tensor, scale: float, live_rows: Tensor | None
) -> Routed:
    """Routes every row, masks afterwards, and appends the shared expert without being told."""
    routed = in_torch(logits, hash_table[input_ids.clamp(0, len(hash_table) - 1)], scale)
    return without_padding(appended(routed, logits.shape[1]), live_rows)
