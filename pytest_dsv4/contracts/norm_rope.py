"""RMSNorm and RoPE, which writers of a cache fuse: their inputs, and what fp32 can make of them."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.intervals import LEAST_NORMAL, ROUNDOFF, Interval, joined
from pytest_dsv4.harness.run.bits import mix

ROPE_WIDTH = 64


def normed(values: Interval, weight: Tensor, epsilon: float) -> Interval:
    """`values / sqrt(mean(values^2) + epsilon) * weight`, over the last axis."""
    # A sum in any order, halved by the root; then a fast rsqrt, the mean and two products.
    error = (values.low.shape[-1] / 2 + 8) * ROUNDOFF
    factor = Interval(
        (values.most.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (1 - error),
        (values.least.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (1 + error),
    )
    return values.times(factor).times(Interval.around(weight))


def turned(values: Interval, cos_sin: Tensor) -> Interval:
    """RoPE on the last 64 channels, in interleaved pairs. A row of `cos_sin` is 32 of each."""
    even, odd = (values.columns(slice(first - ROPE_WIDTH, None, 2)) for first in (0, 1))
    cos, sin = cos_sin.double().chunk(2, -1)
    pairs = _combined(even, cos, odd, -sin), _combined(even, sin, odd, cos)
    rope = Interval(*(torch.stack(ends, -1).flatten(-2) for ends in zip(*pairs, strict=True)))
    return joined(values.columns(slice(-ROPE_WIDTH)), rope)


def _combined(a: Interval, x: Tensor, b: Interval, y: Tensor) -> Interval:
    """a x + b y, with each product and the sum rounded, or flushed to 0."""
    first, second = a.times(Interval.around(x)), b.times(Interval.around(y))
    total = Interval(first.low + second.low, first.high + second.high)
    return total.widened(2 * ROUNDOFF * (first.most + second.most) + 3 * LEAST_NORMAL)


def mixed(values: Interval) -> Interval:
    """Times Sylvester's Hadamard matrix, over the root of its size. That is a power of two."""
    width = values.low.shape[-1]
    signs = values.low.new_ones(1, 1)
    while len(signs) < width:
        signs = torch.cat((signs.tile(2), torch.cat((signs, -signs), 1)))
    # A sum in any order; then a fast rsqrt and a product.
    error = (values.high - values.low) / 2 + (width + 4) * ROUNDOFF * values.most + LEAST_NORMAL
    middle = (values.low + values.high) / 2 @ signs
    return Interval.around(middle / width**0.5, error.sum(-1, keepdim=True) / width**0.5)


def angles(positions: Tensor, salt: int) -> Tensor:
    """[..., 64] in fp32: rows of a `cos_sin` table, with an angle of their own for each pair.

    They are rational points of the circle, cut to 20 bits, so every device makes the same.
    """
    pair = torch.arange(ROPE_WIDTH // 2, device=positions.device)
    noise = mix(mix(positions.long()[..., None], salt) + pair)
    a, b = noise % 1021 + 1, (noise >> 12) % 2041 - 1020
    sides = torch.cat((a * a - b * b, 2 * a * b), -1) << 20
    return (sides // (a * a + b * b).tile(2)).float() / 2**20


def norm_weight(width: int, salt: int, device: torch.device) -> Tensor:
    """In fp32, and exact in bf16: from 0.5 to 2, and one in 16 negative."""
    noise = mix(torch.arange(width, device=device), salt)
    return (noise % 192 + 64).float() / 128 * (1 - 2 * ((noise >> 16) % 16 == 0))
