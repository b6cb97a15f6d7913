"""The router's oracle, on results made by hand, and its interval against honest arithmetic."""

import math

import pytest
import torch

from pytest_dsv4.contracts.router import intervals
from pytest_dsv4.contracts.router.oracle import Routing
from pytest_dsv4.core.errors import BadInput, Violation
from pytest_dsv4.testing import check_router

# Scores of exactly 5, 6, 7 and 8.
LOGITS = [25.0, 36.0, 49.0, 64.0]


def routing(ids, weights, logits=LOGITS, bias=(0, 0, 0, 0), live=1, packed=None, shared=0):
    return Routing(
        logits=torch.tensor([logits]),
        bias=torch.tensor(bias, dtype=torch.float32),
        top_k=2,
        scale=1.5,
        live=live,
        weights=torch.tensor([weights], dtype=torch.float32),
        ids=torch.tensor([ids]),
        packed=None if packed is None else torch.tensor([packed]).int(),
        shared=shared,
    )


RIGHT = {
    "best first": routing([3, 2], [0.8, 0.7]),
    "worst first": routing([2, 3], [0.7, 0.8]),
    "steered by the bias": routing([0, 2], [0.625, 0.875], bias=(9, 0, 9, 0)),
    "either tie": routing([3, 1], [0.75, 0.75], logits=[1.0] * 4),
    "a near tie, either way": routing([0, 1], [0.75, 0.75], logits=[1, 1, 1 + 2**-22, 0]),
    "padding": routing([-1, -1], [0, -0.0], [math.nan] * 4, live=0, packed=[-65536] * 2),
    "packed": routing([3, 2], [0.8, 0.7], packed=[0x33F4D, 0x23F33]),
    "NaN": routing([0, 1], [math.nan, 7], logits=[1, 2, 3, math.nan], packed=[0x7FFF, 0x140E0]),
    "shared": routing(
        [3, 2, 4], [0.8, 0.7, 1 - 2**-23], shared=1, packed=[0x33F4D, 0x23F33, 0x43F80]
    ),
    "two shared": routing([3, 2, 4, 5], [0.8, 0.7, 1, 1], shared=2),
    "shared, in the padding": routing([-1] * 3, [0] * 3, live=0, shared=1),
    "shared, beside NaN": routing([0, 1, 4], [math.nan] * 3, logits=[math.nan] * 4, shared=1),
    "underflow": routing([0, 1], [0, 0], logits=[-200.0, -190, -180, -170]),
    "-inf": routing([3, 0], [1.5, 0], logits=[-math.inf] * 3 + [1]),
}
WRONG = {
    "took expert 1 .* missed expert 2": routing([3, 1], [6 / 7, 9 / 14]),
    "missed expert 2": routing([0, 1], [0.75, 0.75], logits=[1, 1, 1 + 2**-17, 0]),
    "missed expert 3 .logit inf": routing([0, 1], [0, 0], logits=[1, 1, 1, math.inf]),
    "taken twice": routing([3, 3], [0.75, 0.75]),
    "out of range": routing([3, 4], [0.8, 0.7]),
    r"out of range: \[-1": routing([-1, 0], [0, 0], logits=[math.nan] * 4),
    "weight 0.69.*, not 0.8": routing([3, 2], [0.7, 0.8]),
    "off by 6.* roundoffs, of 16.3 allowed": routing([3, 2], [0.8 * (1 + 2**-18), 0.7]),
    "weight nan, not 0 to 1.5": routing([0, 1], [math.nan] * 2, logits=[-200.0] * 4),
    "it is padding": routing([-1, -1], [0, math.nan], live=0),
    "0x00033f4c, not 0x00033f4d": routing([3, 2], [0.8, 0.7], packed=[0x33F4C, 0x23F33]),
    "0xffffffff, not 0xffff0000": routing([-1, -1], [0, 0], live=0, packed=[-1, -1]),
    r"column 2 is not the shared expert, 4: \[4, 3, 2": routing([4, 3, 2], [1, 0.8, 0.7], shared=1),
    r"out of range: \[3, 4, 4": routing([3, 4, 4], [0.8, 0.7, 1], shared=1),
    "shared expert has weight 1.5, not 1": routing([3, 2, 4], [0.8, 0.7, 1.5], shared=1),
    "shared expert has weight 0,": routing([0, 1, 4], [0] * 3, logits=[-200.0] * 4, shared=1),
    r"padding.* ids \[-1, -1, 4": routing([-1, -1, 4], [0, 0, 1], live=0, shared=1),
    r"shape \(1, 2\), not \(1, 3\)": routing([3, 2], [0.8, 0.7], shared=1),
    r"ids has shape \(1, 3\)": routing([3, 2, 1], [0.8, 0.7]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_it_accepts(name):
    RIGHT[name].expect_right()


@pytest.mark.parametrize("seen", WRONG)
def test_it_rejects(seen):
    with pytest.raises(Violation, match=seen):
        WRONG[seen].expect_right()


def test_a_tie_rule_binds_only_where_every_router_sees_a_tie():
    evened = {"bias": (195, 194, 193, 192)}
    routing([0, 1], [15 / 22, 9 / 11], **evened).expect_ties_to("lowest")
    with pytest.raises(Violation, match=r"took expert 2 .* left expert 1"):
        routing([0, 2], [0.625, 0.875], **evened).expect_ties_to("lowest")
    # Near 8 the sums need not round alike.
    routing([0, 2], [0.625, 0.875], bias=(3, 2, 1, 0)).expect_ties_to("lowest")
    # The exact key of expert 0 is the greatest, by 1e-12, which float64 sees.
    routing([0, 3], [15 / 26, 12 / 13], **evened).expect_ties_to("highest")


def fast_softplus(x):
    """As a GPU does it: the exponential is `exp2` of a rounded product."""
    small = torch.exp2(-x.abs() * math.log2(math.e))
    rounded = 1 + small
    return x.clamp(min=0) + torch.where(rounded == 1, small, small * rounded.log() / (rounded - 1))


@pytest.mark.parametrize("softplus", [torch.nn.functional.softplus, fast_softplus])
def test_honest_scores_lie_inside_the_interval(softplus):
    x = torch.cat((torch.linspace(-110, 110, 2_000_001), torch.logspace(-30, 38, 10_000)))
    low, high = intervals.scores(x)
    scores = softplus(x).sqrt().double()
    assert ((low <= scores) & (scores <= high)).all()


@pytest.mark.parametrize(("lost", "caught"), [(0, False), (2, False), (5, True)])
def test_scores_that_lose_five_bits_are_caught(lost, caught):
    logits = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0))
    scores = torch.nn.functional.softplus(logits).sqrt()
    taken, ids = (scores.view(torch.int32) >> lost << lost).view(torch.float32).topk(6)
    weights = taken / taken.sum(1, keepdim=True) * 1.5
    result = Routing(logits, torch.zeros(64), 6, 1.5, 1000, weights, ids)
    try:
        result.expect_right()
    except Violation:
        assert caught
    else:
        assert not caught


def test_a_users_own_tensors_with_a_table_and_a_shared_expert():
    def check(tokens):
        weights, ids = (
            torch.tensor([[0.625, 0.875, 1], [0] * 3]),
            torch.tensor([[0, 2, 4], [-1] * 3]),
        )
        inputs = torch.tensor([LOGITS] * 2), torch.ones(4), 2, 1.5
        hashes = {"token_ids": torch.tensor(tokens), "hash_table": torch.tensor([[3, 1], [2, 0]])}
        check_router(*inputs, weights, ids, live_rows=1, shared_experts=1, **hashes)

    check([1, 99])
    with pytest.raises(Violation, match="where the table has"):
        check([0, 99])
    with pytest.raises(BadInput, match="outside the table"):
        check([-1, 0])
