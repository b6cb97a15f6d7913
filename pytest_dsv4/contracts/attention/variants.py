"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.attention import reference
from pytest_dsv4.contracts.attention.controls import AlternatingOrder, in_torch, variant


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


@variant("float32-output", repeatable=True, converted=True, max_rows=8, k=(128, 512))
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


@variant("torch-attention")
def torch_attention(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """No Triton, and its result is the first heads of a wider buffer."""
    wider = q.new_empty((len(q), q.shape[1] + 1, q.shape[2]))
    return wider[:, :-1].copy_(in_torch(q, kv, indices, scale))


def _decoded(pages: Tensor, slots: Tensor, format: str) -> Tensor:
    """With torch's own FP8 types, and a table for FP4."""
    size, record, is_fp4 = pages.shape[1], pages.shape[3], "fp4" in format
    values = {584: 576, 528: 512, 288: 256}[record]
    page, place = (slots // size)[..., None], (slots % size)[..., None]
    byte = torch.arange(record, device=slots.device)
    split = torch.where(
        byte < values, place * values, (size - 1) * values + place * (record - values)
    )
    offsets = (place * record if "whole" in format else split) + byte
    data, scales = pages.flatten(1)[page, offsets].tensor_split([values], -1)
    if is_fp4:
        nibbles = torch.stack((data & 15, data >> 4), -1).flatten(-2)
        size_of = (nibbles & 7).float()
        numbers = torch.where(size_of < 5, size_of / 2, (size_of - 2) + (size_of == 7))
        factors = scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1)
        return numbers.where(nibbles < 8, -numbers) * factors
    factors = (scales.float() - 127).exp2().repeat_interleave(512 // scales.shape[-1], -1)
    keys = data[..., :512].view(torch.float8_e4m3fn).float() * factors
    if format == "v4":
        keys[..., 448:] = data[..., 448:].contiguous().view(torch.bfloat16)
    return keys


@variant("decodes-in-torch", max_rows=8, heads=(8, 64), k=(128, 512), requires="extra_paged_kv")
def decodes_in_torch(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    format: str,
    extra_paged_kv: Tensor,
    extra_indices: Tensor,
    extra_format: str,
    scale: float,
    out: Tensor,
) -> Tensor:
    """The extra cache first. It writes `out`, and returns something else."""
    caches = ((extra_paged_kv, extra_indices, extra_format), (paged_kv, indices, format))
    live = torch.cat((extra_indices, indices), 1) >= 0
    keys = torch.cat([_decoded(pages, at.clamp(min=0).long(), f) for pages, at, f in caches], 1)
    keys = keys.where(live[:, :, None], 0)
    scores = (q.float() @ keys.mT * scale).where(live[:, None], -math.inf)
    out.copy_(scores.softmax(2).nan_to_num(nan=0) @ keys)
    return scores.logsumexp(2)
