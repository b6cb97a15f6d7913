"""mHC in float64, with how far an honest kernel can be from it. docs/mhc.md derives each bound."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.intervals import BF16_ROUNDOFF, LEAST_NORMAL, Interval, to_bfloat16
from pytest_dsv4.contracts.intervals import ROUNDOFF as U
from pytest_dsv4.contracts.mhc.limits import Precision
from pytest_dsv4.contracts.norm_rope import normed

EPS = 1e-6
ORDER = (-2, *(-1, -2) * 19)
"""The axes over which Sinkhorn sums. The softmax was the first half of its 20 rounds."""
PRODUCT_ERROR: dict[Precision, float] = {
    "float32": (1 + 2**-21) ** 2 - 1,  # each operand may be split into two of TF32
    "tf32": (1 + 2**-10) ** 2 - 1,  # both may be cut short
    "bfloat16": (1 + BF16_ROUNDOFF) ** 3 - 1,  # the sum may be rounded too
}
COLUMN_ERROR = 4 * EPS + 16 * U


class Streams(NamedTuple):
    """[tokens, 4, hidden]. After a post step a kernel may read either of the first two."""

    stored: Tensor
    unrounded: Tensor | None = None
    doubt: Tensor | None = None
    """How far each of those may be off."""


class Comb(NamedTuple):
    start: Tensor
    """[tokens, 4, 4]: the matrix that Sinkhorn balances."""
    ratio_error: Tensor
    """[tokens, 1, 1], in the logarithm: of what no scaling of rows and columns changes."""
    scaling_error: Tensor


class Due(NamedTuple):
    ranges: dict[str, Interval]
    """For each result but `next_comb`."""
    comb: Comb | None
    free: Tensor
    """[tokens]: those with an input that is not finite."""


def due(tokens: Tensors, weights: Tensors, precision: Precision, norm_eps: float) -> Due:
    """Both in float64. It gives every result that these inputs define."""
    ranges, comb = {}, None
    if "embedding" in tokens:
        streams = Streams(tokens["embedding"][:, None].repeat(1, 4, 1))
        ranges["new_streams"] = Interval.around(streams.stored)
    elif "x" in tokens:
        streams, ranges["new_streams"] = _posted(tokens)
    else:
        streams = Streams(tokens["streams"])
    pre = Interval.around(torch.full_like(streams.stored[..., 0], 1 / 4))
    if "fn" in weights:
        logits, error = _logits(streams, weights, precision, norm_eps)
        gates = Interval(*(end.sigmoid() for end in Interval.around(logits[:, :8], error[:, :8])))
        gates = gates.widened(12 * U * gates.high + 2 * U)
        ranges["next_pre"] = pre = Interval(*(end[:, :4] + EPS for end in gates))
        ranges["next_post"] = Interval(*(2 * end[:, 4:] for end in gates))
        spread = 2 * error[:, 8:].amax(1)[:, None, None] + 64 * U
        start = logits[:, 8:].reshape(-1, 4, 4).softmax(-1) + EPS
        comb = Comb(start, 2.25 * (spread + 4 * len(ORDER) * U), 2.5 * spread + 2**13 * U)
    if "pre_mix" in tokens:
        pre = Interval.around(tokens["pre_mix"])
    ranges["layer_input"] = _collapsed(streams, pre, weights.get("norm_weight"), norm_eps)
    totals = torch.stack([each.flatten(1).sum(1) for each in tokens.values()])
    return Due(ranges, comb, ~totals.isfinite().all(0))


def balanced(matrix: Tensor) -> Tensor:
    for axis in ORDER:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
    return matrix


def _posted(tokens: Tensors) -> tuple[Streams, Interval]:
    shares = torch.cat((tokens["post"][:, None], tokens["comb"]), 1).mT
    sources = torch.cat((tokens["x"][:, None], tokens["streams"]), 1)
    exact, error = shares @ sources, 6 * U * shares.abs() @ sources.abs()
    new = Interval.around(exact, error)
    rounded = new.in_bfloat16()
    streams = Streams(to_bfloat16(exact), exact, error + rounded.high - rounded.low)
    hull = Interval(new.low.minimum(rounded.low), new.high.maximum(rounded.high))
    return streams, hull.widened(8 * LEAST_NORMAL)


def _logits(
    streams: Streams, weights: Tensors, precision: Precision, norm_eps: float
) -> tuple[Tensor, Tensor]:
    """[tokens, 24], and their error. Zeros add nothing to it, so it is least on sparse inputs."""
    fn, flat = weights["fn"].T, streams.stored.flatten(1)
    dot, square, most = flat @ fn, flat.square().mean(1, keepdim=True), flat.abs()
    dot_error, square_error = torch.zeros_like(dot), torch.zeros_like(square)
    if streams.unrounded is not None and streams.doubt is not None:
        other, doubt = streams.unrounded.flatten(1), streams.doubt.flatten(1)
        most = most.maximum(other.abs()) + doubt
        dot_error = (other @ fn - dot).abs() + doubt @ fn.abs()
        square_error = (other.square().mean(1, keepdim=True) - square).abs()
        square_error += (2 * doubt * most).mean(1, keepdim=True)
    size, terms = most @ fn.abs(), most.sign() @ fn.sign().abs()
    dot_error += PRODUCT_ERROR[precision] * size + (terms + 8) * U * (size + dot.abs())
    slack = (most.sign().sum(1, keepdim=True) + 8) * U
    factor = Interval(
        (square + square_error + norm_eps).rsqrt() * (1 - slack),
        ((square - square_error).clamp(min=0) + norm_eps).rsqrt() * (1 + slack),
    )
    mixes = Interval.around(dot, dot_error).times(factor)
    scale = torch.cat(
        [each.expand(n) for each, n in zip(weights["scale"], (4, 4, 16), strict=True)]
    )
    roundings = 4 * U * (mixes.most * scale.abs() + weights["base"].abs())
    error = (mixes.high - mixes.low) / 2 * scale.abs() + roundings
    return (mixes.low + mixes.high) / 2 * scale + weights["base"], error


def _collapsed(streams: Streams, pre: Interval, weight: Tensor | None, norm_eps: float) -> Interval:
    middle, most = (pre.low + pre.high)[:, None] / 2, pre.most[:, None]
    error = ((pre.high - pre.low)[:, None] / 2 + 5 * U * most) @ streams.stored.abs()
    if streams.unrounded is not None and streams.doubt is not None:
        error += most @ ((streams.unrounded - streams.stored).abs() + streams.doubt)
    total = Interval.around((middle @ streams.stored)[:, 0], error[:, 0] + 8 * LEAST_NORMAL)
    if weight is not None:
        unit = normed(total.perhaps_in_bfloat16(), torch.ones_like(weight), norm_eps)
        total = unit.perhaps_in_bfloat16().times(Interval.around(weight))
        total = total.widened(U * total.most + LEAST_NORMAL)
    return total.perhaps_in_bfloat16()
