"""The inputs of `slots` are what their recipes say, and its oracle takes every legal list."""

from dataclasses import replace

import pytest
import torch
from generating import all_cases, searched, staged

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.slots.cases import Request, SlotsCase, indices_only
from pytest_dsv4.contracts.slots.limits import refusal
from pytest_dsv4.contracts.slots.oracle import due_slots, judge
from pytest_dsv4.contracts.slots.reference import list_slots
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput, Violation
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import scope_for

REFERENCE = declared(list_slots)
# Places 0, 5 and 6 of request 1 are slots 28, 9 and 10. The second token is padding.
SMALL = SlotsCase(2, ((Request(8),),), page_size=4, width=2, k=4)
GIVEN = {
    "indices": torch.tensor([[5, -1, 0, 6], [1, 2, 3, 4]]),
    "requests": torch.tensor([1, 2**30]),
    "live": torch.tensor([True, False]),
    "block_table": torch.tensor([[3, 4], [7, 2]]),
}


def expect_right(row, count, padding=(-1, 0)):
    slots = torch.tensor([row, [padding[0]] * len(row)])
    outputs = {"slots": slots, "counts": torch.tensor([count, padding[1]])}
    judge(Call(SMALL, 0, REFERENCE, GIVEN, outputs, "")).expect_right()


@pytest.mark.parametrize(
    ("row", "count", "padding"),
    [
        ([9, 28, 10], 3, (-1, 0)),
        ([-1, 10, -1, 28, 9, -1], 6, (-1, 6)),
        ([10, 9, 28, 28, -77], 3, (12, 0)),
    ],
)
def test_order_holes_width_and_what_is_past_the_count_are_free(row, count, padding):
    expect_right(row, count, padding)


@pytest.mark.parametrize(
    ("arguments", "symptom", "words"),
    [
        (([9, -1, 28, 10], 3), "cut-off", "slot 10, of index 6, stands past the count of 3"),
        (([9, 28, -1], 3), "missing-slot", "slot 10, of index 6, is missing"),
        (([9, 28, 11], 3), "wrong-slot", "slot 11 is not due"),
        (([9, 28, 10, 27], 4), "extra-slot", "slot 27 is not due"),
        (([9, 28, 10, 9], 4), "repeated-slot", "slot 9 is listed 2 times"),
        (([9, 28, 10, -4], 4), "negative-slot", "-4 is neither"),
        (([9, 28, 10], 4), "count", "its count is 4"),
        (([9, 28, 10], 3, (-1, -1)), "count", "row 1: its count is -1"),
        (([9, 28, 10], 3, (12, 1)), "padding", "row 1: the token is not live"),
    ],
)
def test_each_fault_has_its_symptom(arguments, symptom, words):
    with pytest.raises(Violation, match=words) as caught:
        expect_right(*arguments)
    assert caught.value.symptom == symptom


def positions_due(request, **more):
    """In pages of 1 and through a table that changes nothing, a slot is its position."""
    case = SlotsCase(request.tokens, ((request,),), 1, 300, window=128, **more)
    given = {**staged("slots", case), "block_table": torch.arange(300)[None]}
    return [sorted(row[row >= 0].tolist()) for row in due_slots(Call(case, 0, None, given, {}, ""))]


def test_the_window_slides_at_position_128():
    due = positions_due(Request(129, tokens=3))
    assert due == [[*range(127)], [*range(128)], [*range(1, 129)]]


def test_a_window_starts_no_earlier_than_it_may():
    due = positions_due(Request(201, tokens=2, window_start=199), has_starts=True)
    assert due == [[199], [199, 200]]


def test_a_draft_block_sees_itself_and_a_whole_window():
    assert positions_due(Request(205, tokens=5), draft_block=5) == [[*range(72, 205)]] * 5


@pytest.mark.parametrize("length", [3, 4, 100, 512, 516, 16000])
def test_picks_are_distinct_entries_that_the_token_sees_and_then_minus_one(length):
    case = SlotsCase(3, ((Request(length, tokens=3),),), 64, 65, k=128, compress_ratio=4)
    given = staged("slots", case)
    for row, position in zip(given["indices"].tolist(), range(length - 3, length), strict=True):
        entries = (position + 1) // 4
        picks, rest = row[:entries], row[entries:]
        assert len({*picks}) == min(entries, 128)
        assert min(picks, default=0) >= 0
        assert max(picks, default=-1) == entries - 1
        assert {*rest} <= {-1}


def test_the_two_views_of_a_batch_agree_and_no_cell_repeats_a_page():
    step = (Request(9, tokens=2), Request(70, copies=2))
    case = SlotsCase(5, (step,), 64, 2, k=16, window=8, compress_ratio=2, spare_rows=1)
    given = staged("slots", case)
    assert given["query_start_loc"].tolist() == [0, 2, 3, 4, 4]
    assert given["seq_lens"].tolist() == [9, 70, 70, 0]
    assert given["requests"].tolist() == [0, 0, 1, 2, 0]
    assert given["positions"].tolist() == [7, 8, 69, 69, 0]
    assert given["live"].tolist() == [True] * 4 + [False]
    assert given["indices"][4].tolist() == [-1] * 16
    pages = torch.cat((given["block_table"], given["window_table"]), 1).flatten().tolist()
    assert sorted(pages) == [*range(1, 25)]


@pytest.mark.parametrize("padding", ["far-request", "negative-request"])
@pytest.mark.parametrize("strided", [False, True])
def test_a_wild_request_lies_gigabytes_away_without_wrapping(padding, strided):
    case = SlotsCase(9, ((Request(9),),), 64, 65, k=128, padding=padding, strided=strided)
    given = staged("slots", case)
    offsets = given["requests"][1:].long().abs() * given["block_table"].stride(0)
    assert ((offsets > 2**30) & (offsets < 2**31 - 65)).all()
    assert (given["indices"][1:] >= 0).any(1).all()


@pytest.mark.parametrize("pages", [16, 17, 100])
def test_a_case_for_a_chain_has_a_valid_table_for_every_index(pages):
    case = indices_only(tokens=5, k=512, longest=1000, page_size=64, pages=pages)
    given = staged("slots", case)
    assert refusal(case, REFERENCE) is None
    assert given["live"].all()
    for row in given["block_table"][given["requests"]].tolist():
        assert len({*row} & {*range(pages)}) == len(row) == 16
    with pytest.raises(BadInput, match="needs 16 pages"):
        indices_only(5, 512, 1000, 64, 15)


@pytest.mark.parametrize(
    "change",
    [
        {"k": 0},
        {"tokens": 0},
        {"width": 1},
        {"draft_block": 1},
        {"has_starts": True},
        {"first_page": 2**28},
        {"pages": 1},
        {"steps": ((Request(2, tokens=3),),)},
        {"steps": ((Request(8, window_start=1),),)},
    ],
)
def test_a_case_that_means_nothing_is_refused(change):
    with pytest.raises(BadInput):
        replace(SMALL, **change)


TARGETS = {
    "reference": list_slots,
    "by request": dsv4.target("slots", requires="window_table", max_rows=7, compress_ratios=128)(
        lambda indices, window, window_table, query_start_loc, compress_ratio: None
    ),
    "every entry": dsv4.target("slots", k=(16, 8320), page_sizes=(1, 1024), contiguous=True)(
        lambda lengths, requests, live: None
    ),
    "drafts": dsv4.target("slots", requires=("draft_block", "window_starts"), max_rows=4)(
        lambda window, draft_block, window_starts, live: None
    ),
    "one token": dsv4.target("slots", max_rows=1, page_sizes=1, windows=1024, holes=False)(
        lambda indices, window, window_table, draft_block, live: None
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits(name):
    target = declared(TARGETS[name])
    for clause, case in all_cases(target, "cuda", 12):
        assert refusal(case, target) is None, (clause.id, case)


def test_a_model_keeps_a_run_to_its_shapes():
    clause = find_clause("slots.one-list")
    cases = searched(clause, scope_for(clause, Scope(REFERENCE, "cuda", "ci"), MODELS["v4.1"]), 0)
    assert {(case.k, case.compress_ratio) for case in cases} == {(512, 1), (512, 2)}
