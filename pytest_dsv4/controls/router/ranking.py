"""Faults in choosing the experts."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.router.build import Routed, control, replacing
from pytest_dsv4.reference.router import kernels


@control("first-256-experts-only", "top-experts")
@replacing("keys_of")
@triton.jit
def first_256_experts_only(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return kernels.keys_of(scores, bias, exists & (tl.arange(0, exists.shape[1])[None, :] < 256))


@control("ignores-the-bias", "bias")
@replacing("keys_of")
@triton.jit
def ignores_the_bias(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return kernels.keys_of(scores, 0.0, exists)


@control("id-shares-the-key", "near-ties")
@replacing("keys_of")
@triton.jit
def id_shares_the_key(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Gives up a key's low nine bits, as one reduction over key and id together would."""
    return kernels.keys_of(scores, bias, exists) & -512


@control("spare-lanes-hold-zero", "odd-experts")
@replacing("keys_of")
@triton.jit
def spare_lanes_hold_zero(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(exists, kernels.keys_of(scores, bias, exists), 0)


@control("taken-becomes-minus-1e30", "extreme-bias")
@replacing("without")
@triton.jit
def taken_becomes_minus_1e30(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(expert == taken, -0x7149F2CA, keys)


@control("taken-becomes-minus-inf", "non-finite-bias")
@replacing("without")
@triton.jit
def taken_becomes_minus_inf(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(expert == taken, -0x7F800000, keys)


@control("nan-repeats-an-expert", "nan-logits")
@replacing("keys_of")
@triton.jit
def nan_repeats_an_expert(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """NaN loses every comparison, so it looks like an expert that is gone."""
    return kernels.keys_of(scores, bias, exists & (scores == scores))


@control("removes-by-value", "ties")
@replacing("without")
@triton.jit
def removes_by_value(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(keys == tl.max(keys, 1, keep_dims=True), kernels.GONE, keys)


@triton.jit
def highest_of_the_best(keys: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return -kernels.best_expert(keys, -expert)


HighestTies = replacing("best_expert")(highest_of_the_best)


@control("router-ties-against-claim", "tie-rule", ties="lowest")
class TiesAgainstClaim(HighestTies):  # type: ignore[valid-type,misc]
    pass


def route_highest_ties(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    return HighestTies()(logits, bias, top_k, scale, None, None, None)


@control("ties-go-to-the-higher-score", "bias-tie-rule", ties="lowest")
def ties_go_to_the_higher_score(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    """Equal experts still go by id, so only a tie that the bias makes shows this."""
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    by_score = scores.argsort(dim=1, descending=True, stable=True)
    by_key = (scores + bias).gather(1, by_score).argsort(dim=1, descending=True, stable=True)
    ids = by_score.gather(1, by_key[:, :top_k])
    taken = scores.gather(1, ids)
    return taken / taken.sum(1, keepdim=True) * scale, ids


@control("ties-follow-the-batch", "independent-rows")
def ties_follow_the_batch(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    """Each choice is legal, but which one is made depends on the batch's other rows."""
    lowest = kernels.route(logits, bias, top_k, scale)
    highest = route_highest_ties(logits, bias, top_k, scale)
    odd = lowest[1].sum() % 2 == 1
    return torch.where(odd, highest[0], lowest[0]), torch.where(odd, highest[1], lowest[1])


class AlternatingTies:
    """Right, but takes other ties on every second call, as racing atomics might."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(
        self, logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
    ) -> Routed:
        self._calls += 1
        route = kernels.route if self._calls % 2 else route_highest_ties
        return route(logits, bias, top_k, scale)


@control("router-ties-change", "repeatable", "unstable", repeatable=True)
class TiesChange(AlternatingTies):
    pass
