"""What an honest fp32 router can compute: bounds in float64, derived in docs/router.md."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.intervals import LEAST_NORMAL, ROUNDOFF, Interval

_SCORE_ROUNDOFFS = 10
_ROUNDOFFS_PER_NEGATIVE_UNIT = 0.625  # a fast exp rounds its argument first
_PLAIN_SOFTPLUS_ERROR = 2.0**-21  # `1 + exp(x)` is rounded, and then a fast log taken near 1
_UNDERFLOWS_BELOW = -87.0
_UNDERFLOWED_SCORE = 2.0**-62
_EPSILON = 1e-20  # V4.1 adds this to the sum


def exact_scores(logits: Tensor) -> Tensor:
    x = logits.double()
    return (x.clamp(min=0) + (-x.abs()).exp().log1p()).sqrt()


def scores(logits: Tensor, plain_softplus: bool = False) -> Interval:
    x = logits.double()
    least = most = exact_scores(logits)
    if plain_softplus:
        errors = (-_PLAIN_SOFTPLUS_ERROR, _PLAIN_SOFTPLUS_ERROR)
        least, most = [(most.square() + error).clamp(min=0).sqrt() for error in errors]
    below_zero = (-x).clamp(0, -_UNDERFLOWS_BELOW)
    error = (_SCORE_ROUNDOFFS + _ROUNDOFFS_PER_NEGATIVE_UNIT * below_zero) * ROUNDOFF
    underflows = x < _UNDERFLOWS_BELOW
    return Interval(
        (least * (1 - error)).masked_fill(underflows, 0),
        (most * (1 + error)).masked_fill(underflows, _UNDERFLOWED_SCORE),
    )


def keys(score: Interval, bias: Tensor) -> Interval:
    """Rounding never reverses an order, so these serve a router that adds in float64 too."""
    return Interval(*((bound + bias.double()).float() for bound in score))


def weight_error(top_k: int) -> float:
    """Of the additions, a fast division, and the scale."""
    return (top_k + 5) * ROUNDOFF


def shared_error(top_k: int) -> float:
    """A router may find that 1 as the sum of its weights, over the scale."""
    return 2 * weight_error(top_k)


def weights(taken: Interval, scale: float) -> Interval:
    """A weight is least when its own score is least and the others are greatest."""
    top_k = taken.low.shape[1]
    others = 1 - torch.eye(top_k, dtype=torch.float64, device=taken.low.device)
    low = taken.low / (taken.low + (taken.high[:, None] * others).sum(2) + _EPSILON)
    high = taken.high / (taken.high + (taken.low[:, None] * others).sum(2))
    error = weight_error(top_k)
    return Interval(
        (low * scale * (1 - error) - LEAST_NORMAL * max(1, scale)).clamp(min=0),
        high * scale * (1 + error) + LEAST_NORMAL,
    )
