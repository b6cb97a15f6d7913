"""The oracle against a second, slow one, and the exact words of each complaint."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from pytest_dsv4.contracts.kernel import POISON
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.core.errors import Violation


def selection(scores, out, count=None, start=0, **paging):
    count = len(scores) - start if count is None else count
    out = torch.tensor([out], dtype=torch.int32)
    return Selection(
        torch.tensor([scores]), torch.tensor([start]), torch.tensor([count]), out, **paging
    )


def passes(check):
    try:
        check()
    except Violation:
        return False
    return True


@hypothesis.seed(0)
@hypothesis.settings(max_examples=1500, database=None, deadline=None)
@hypothesis.given(st.data())
def test_it_agrees_with_the_rule_spelt_out_in_lists(data):
    values = st.sampled_from([-math.inf, -1.0, -0.0, 0.0, 1.0, 1.0000001, math.inf])
    scores = data.draw(st.lists(values, min_size=1, max_size=6))
    start = data.draw(st.integers(0, len(scores)))
    count = data.draw(st.integers(0, len(scores) - start))
    k = data.draw(st.integers(1, 4))
    due = min(k, count)
    out = [*data.draw(st.permutations(range(count)))[:due], *[-1] * (k - due)]
    for slot, value in data.draw(
        st.dictionaries(st.integers(0, k - 1), st.integers(-2, 6), max_size=2)
    ).items():
        out[slot] = value

    window, picks = scores[start : start + count], out[:due]
    best = sorted(range(count), key=lambda index: (-window[index], index))[:due]
    legal = (
        out[due:] == [-1] * (k - due)
        and len(set(picks) & set(range(count))) == due
        and sorted(window[i] for i in picks) == sorted(window[i] for i in best)
    )
    judged = selection(scores, out, count, start)
    assert passes(judged.expect_exact) == legal
    assert passes(judged.expect_exact_or_in_range) == legal
    assert passes(lambda: judged.expect_ties_to("lowest")) == (legal and set(picks) == set(best))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([0, POISON], "row 0: 1 of 2 slots were never written, from slot 1"),
        (
            [0, 3],
            "row 0: index out of range: slot 1 holds 3, which is not among the row's 3 scores",
        ),
        ([0, 0], "row 0: index 0 was taken twice"),
        (
            [0, -1],
            "row 0: slot 1 holds -1, but the first 2 slots are due an index; 1 slots hold one",
        ),
        ([0, 1], "row 0: 1 of 2 picks are wrong; took index 1 (1), missed index 2 (2)"),
    ],
)
def test_each_complaint_says_what_was_seen(out, message):
    with pytest.raises(Violation) as caught:
        selection([3.0, 1.0, 2.0, 9.0], out, count=3).expect_exact()
    assert str(caught.value) == message


@pytest.mark.parametrize(
    ("out", "legal"),
    [([-1, -1], True), ([-1, 1], True), ([1, 1], False), ([0, 3], False), ([0, POISON], False)],
)
def test_a_row_with_nan_need_only_stay_in_range(out, legal):
    assert passes(selection([1.0, math.nan, 2.0], out).expect_exact_or_in_range) == legal


def test_nan_outside_the_row_excuses_nothing():
    assert not passes(selection([1.0, 2.0, math.nan], [0], count=2).expect_exact_or_in_range)


@pytest.mark.parametrize(
    ("out", "legal"), [([15, 6], True), ([1, 2], False), ([15, 7], False), ([15, 8], False)]
)
def test_picks_are_mapped_back_through_the_page_table(out, legal):
    table = torch.tensor([[7, 3]], dtype=torch.int32)
    judged = selection([0.0, 5.0, 4.0, 9.0], out, count=3, page_table=table, page_size=2)
    assert passes(judged.expect_exact) == legal


def test_a_change_of_order_is_told_from_a_change_of_set():
    judged = selection([1.0, 1.0, 1.0], [0, 1])
    with pytest.raises(Violation, match="the order differs"):
        judged.expect_same_bits(selection([1.0] * 3, [1, 0]), "before")
    with pytest.raises(Violation, match="the set differs"):
        judged.expect_same_bits(selection([1.0] * 3, [0, 2]), "before")
