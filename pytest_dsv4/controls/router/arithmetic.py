"""Faults in the scores, the weights and the packed words."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from pytest_dsv4.controls.router.build import Routed, control, replacing
from pytest_dsv4.reference.router import kernels


@control("naive-softplus", "low-logits")
@replacing("sqrt_softplus")
@triton.jit
def naive_softplus(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.where(x > 20, x, tl.log(1 + tl.exp(x))))


@control("softplus-overflows", "high-logits")
@replacing("sqrt_softplus")
@triton.jit
def softplus_overflows(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(libdevice.log1p(tl.exp(x)))


@control("minus-inf-gives-nan", "infinite-logits")
@replacing("sqrt_softplus")
@triton.jit
def minus_inf_gives_nan(x: tl.tensor) -> tl.tensor:
    """Takes the positive part as the mean of x and |x|."""
    return tl.sqrt(x * 0.5 + tl.abs(x) * 0.5 + libdevice.log1p(tl.exp(-tl.abs(x))))


@triton.jit
def lose_five_bits(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & -32).to(tl.float32, bitcast=True)


@control("scores-lose-five-bits", "weights")
@replacing("sqrt_softplus")
@triton.jit
def scores_lose_five_bits(x: tl.tensor) -> tl.tensor:
    return lose_five_bits(kernels.sqrt_softplus(x))


@control("divides-by-zero", "vanishing-scores")
@replacing("weigh")
@triton.jit
def divides_by_zero(scores: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return scores / tl.sum(scores, 1, keep_dims=True) * scale


@control("scales-before-the-sum", "weights")
@replacing("weigh")
@triton.jit
def scales_before_the_sum(scores: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return kernels.weigh(scores * scale, 1)


@control("bias-in-weights", "bias")
def bias_in_weights(logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float) -> Routed:
    _, ids = kernels.route(logits, bias, top_k, scale)
    keys = (torch.nn.functional.softplus(logits.float()).sqrt() + bias).gather(1, ids.long())
    return keys / keys.sum(1, keepdim=True) * scale, ids


@control("weights-in-rank-order", "bias-ties")
def weights_in_rank_order(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    """Takes the order of the keys for that of the scores."""
    weights, ids = kernels.route(logits, bias, top_k, scale)
    return weights.sort(descending=True).values, ids


@control("bias-cast-to-bfloat16", "bias-precision")
@replacing("keys_of")
@triton.jit
def bias_cast_to_bfloat16(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return kernels.keys_of(scores, bias.to(tl.bfloat16).to(tl.float32), exists)


@control("scores-in-the-logits-type", "bfloat16")
@replacing("load_scores")
@triton.jit
def scores_in_the_logits_type(
    address: tl.tensor, mask: tl.tensor, SCORING: tl.constexpr
) -> tl.tensor:
    return kernels.load_scores(address, mask, SCORING).to(address.dtype.element_ty).to(tl.float32)


@control("packed-truncates", "packed")
@replacing("pack")
@triton.jit
def packed_truncates(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return (ids << 16) | (weights.to(tl.int32, bitcast=True) >> 16)


@control("packed-rounds-half-up", "packed")
@replacing("pack")
@triton.jit
def packed_rounds_half_up(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return (ids << 16) | ((weights.to(tl.int32, bitcast=True) + 0x8000) >> 16)


@control("packed-sign-extends", "padded-rows")
@replacing("pack")
@triton.jit
def packed_sign_extends(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """The -1 of a padded row fills the whole word."""
    return kernels.pack(ids, weights) | (ids >> 16)
