"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.router import intervals


def known(call: Call) -> dict[str, object]:
    logits, bias, listed = call.inputs["logits"], call.inputs["bias"], None
    if call.case.vocabulary:
        tokens = call.inputs["token_ids"].long().clamp(0, call.case.vocabulary - 1)
        bias, listed = 0 * bias, call.inputs["hash_table"][tokens]
    scores = intervals.scores(logits, call.case.plain_softplus)
    keys = intervals.keys(scores, bias)
    has_no_order = keys.low.isnan().any(1, keepdim=True)
    return {
        "bounds": torch.stack(tuple(scores)).masked_fill(has_no_order, torch.nan),
        "listed": listed,
        "error": intervals.weight_error(call.case.top_k),
        "shared": call.case.shared_experts or None,
        "sure_keys": keys.low.where(keys.low == keys.high, torch.nan),
        "exact_keys": intervals.exact_scores(logits) + bias,
    }


def assert_right(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    weights: Tensor,
    ids: Tensor,
    bounds: Tensor,
    error: float,
    listed: Tensor | None,
    shared: int | None,
    live_rows: Tensor | None,
    packed: Tensor | None,
    ties: str | None,
    sure_keys: Tensor,
    exact_keys: Tensor,
) -> None:
    if packed is not None:
        bits = (weights.float() + 0).bfloat16().view(torch.int16).int() & 0xFFFF
        assert ((packed == ids.int() << 16 | bits) | weights.isnan()).all(), "packed is wrong"
    if live_rows is not None:
        assert (ids[live_rows:] == -1).all(), "a padded row has an expert"
        assert (weights[live_rows:] == 0).all(), "a padded row has a weight"
        weights, ids, bounds = weights[:live_rows], ids[:live_rows], bounds[:, :live_rows]
    if shared is not None:
        assert ids.shape[1] == weights.shape[1] == top_k + shared, "a column is missing"
        assert (ids[:, top_k:].cpu() == len(bias) + torch.arange(shared)).all(), (
            "a shared id is wrong"
        )
        is_one = (weights[:, top_k:].double() - 1).abs() <= 2 * error
        assert (is_one | ~bounds[1].isfinite().all(1, keepdim=True)).all(), (
            "a shared weight is not 1"
        )
        weights, ids = weights[:, :top_k], ids[:, :top_k]
    assert all(len({*row} & {*range(len(bias))}) == top_k for row in ids.tolist()), "bad ids"
    # `bounds` holds the least and the most that fp32 can make of each sqrt(softplus(logit)).
    low, high = (bound.gather(1, ids.long()) for bound in bounds)
    if listed is not None:
        assert (ids.sort().values == listed[: len(ids)].sort().values).all(), "not the table's ids"
    else:
        left = (bounds[0] + bias).float().scatter(1, ids.long(), -torch.inf).amax(1, keepdim=True)
        assert not (left > (high + bias[ids]).float()).any(), "a better expert was left"
    others = 1 - torch.eye(top_k).to(low)
    least = scale * (1 - error) * low / (low + high @ others + 1e-20) - 1e-34
    inside = (least <= weights) & (weights <= scale * (1 + error) * high / (high + low @ others))
    assert (inside | least.isnan().any(1, keepdim=True)).all(), f"wrong weights: {weights}"
    if ties is not None:
        for row, taken in enumerate(ids.tolist()):
            for expert in taken:
                twin = (logits[row] == logits[row, expert]) & (bias == bias[expert])
                as_good = exact_keys[row] >= exact_keys[row, expert]
                tied = twin | as_good & (sure_keys[row] == sure_keys[row, expert])
                tied[taken] = False
                assert not tied[slice(expert) if ties == "lowest" else slice(expert, None)].any()
