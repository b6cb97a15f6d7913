"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.attention import reference
from pytest_dsv4.contracts.attention.controls import AlternatingOrder, variant


@variant("changing-order", heads=16, k=128)
class ChangingOrder(AlternatingOrder):
    """Legal as long as it claims nothing."""


def _gathered(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, live: Tensor
) -> tuple[Tensor, Tensor]:
    keys = kv[indices.where(live, 0).long()].float().where(live[:, :, None], 0)
    return keys, (q.float() @ keys.mT * scale).where(live[:, None, :], -math.inf)


@variant("four-roundings", max_rows=65, k=(128, 512))
def four_roundings(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
) -> Tensor:
    """As inexact as an honest kernel gets: it rounds to bf16 wherever the bound allows for it."""
    live = indices >= 0
    if lengths is not None:
        live = live & (torch.arange(indices.shape[1], device=q.device) < lengths[:, None])
    keys, scores = _gathered(q, kv, indices, scale, live)
    peak = scores.amax(2, keepdim=True).nan_to_num(neginf=0)
    shares = (scores - peak).exp().bfloat16().float()
    total = shares.sum(2, keepdim=True)
    out = (shares @ keys / total.clamp(min=1)).bfloat16()
    if sink is None:
        return out
    kept = (total.log() + peak - sink[:, None]).sigmoid().nan_to_num(nan=0)
    return (out * kept).bfloat16()


@variant("float32-output", repeatable=True, max_rows=8, k=(128, 512))
def float32_output(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    keys, scores = _gathered(q, kv, indices, scale, indices >= 0)
    return scores.softmax(2).nan_to_num(nan=0) @ keys


@variant(
    "keys-backwards",
    repeatable=True,
    independent_rows=True,
    same_bits_when_padded=True,
    step="load_slots",
)
@triton.jit
def keys_backwards(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return reference.load_slots(row, tl.where(entry < length, length - 1 - entry, entry), length)
