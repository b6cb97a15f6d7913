"""Faults in the scores, the softmax and the sink."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.attention.build import control, replacing
from pytest_dsv4.reference.attention import kernels


@control("scores-without-rope", "output")
@replacing("score")
@triton.jit
def scores_without_rope(
    q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    scaled = tl.arange(0, kernels.WIDTH)[None, :] < kernels.FP8_WIDTH
    return kernels.score(tl.where(scaled, q, 0).to(tl.bfloat16), keys, live, scale)


@control("four-bit-probabilities", "output")
@replacing("for_the_dot")
@triton.jit
def four_bit_probabilities(shares: tl.tensor) -> tl.tensor:
    """As e4m3 would hold them."""
    rounded = (shares.to(tl.int32, bitcast=True) + 0x80000) & -0x100000
    return rounded.to(tl.float32, bitcast=True).to(tl.bfloat16)


@control("takes-no-peak", "large-scores")
@replacing("origin_for")
@triton.jit
def takes_no_peak(peak: tl.tensor) -> tl.tensor:
    return tl.minimum(kernels.origin_for(peak), 0)


@control("peak-starts-at-zero", "large-scores")
@replacing("origin_for")
@triton.jit
def peak_starts_at_zero(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 0)


@control("masks-with-minus-100", "large-scores")
@replacing("score")
@triton.jit
def masks_with_minus_100(
    q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return tl.where(live[None, :], kernels.score(q, keys, live, scale), -100)


@control("sink-misses-the-peak", "sink")
@replacing("sink_share")
@triton.jit
def sink_misses_the_peak(
    sink: tl.tensor, head: tl.tensor, real: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    return kernels.sink_share(sink, head, real, 0.0)


@control("sinks-of-the-first-block", "head-counts", requires="sink")
@replacing("sink_share")
@triton.jit
def sinks_of_the_first_block(
    sink: tl.tensor, head: tl.tensor, real: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    return kernels.sink_share(sink, head % kernels.HEADS, real, origin)


@control("padding-heads-shrink-the-rest", "padded-heads")
def padding_heads_shrink_the_rest(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    """Quantises the queries by their mean size over all heads, and saturates at twice that."""
    limit = 2 * q.abs().mean((1, 2), keepdim=True)
    return kernels.attend(q.clamp(-limit, limit), kv, indices, scale)
