"""The store's inputs are what their recipes say, and its oracle sees one step in one element."""

from dataclasses import replace

import pytest
import torch
from generating import all_cases, staged

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts import norm_rope, quantising, records
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.intervals import Interval
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.pools import Pool, least_stride
from pytest_dsv4.contracts.store import limits, oracle, strategies
from pytest_dsv4.contracts.store.cases import Step, StoreCase
from pytest_dsv4.contracts.store.variants import a_step_at_a_time
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput, Violation
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed

each_format = pytest.mark.parametrize("name", FORMATS)


def case_of(name, *step, tokens=16, **more):
    pool = Pool(name, 8, tokens // 8 + 2, 8 * FORMATS[name].record_bytes)
    return StoreCase(tokens, pool, (Step(*step),), **more)


def judged(case, inputs, held):
    """The verdict on a target that writes these records."""
    format = case.pool.layout
    every = records.records_in(inputs["cache"], format).clone()
    every[inputs["slots"]] = held
    cache = records.in_pages(every, format, case.pool.page_size)
    return oracle.judge(Call(case, 0, None, inputs, {"cache": cache}, ""))


def symptom_of(result):
    with pytest.raises(Violation) as caught:
        result.expect_right()
    return caught.value.symptom


def elements_of(name, *step):
    """[tokens, groups, group]: the magnitudes, under the canonical scales."""
    format, values = FORMATS[name], staged("store", case_of(name, *step, tokens=64))["values"]
    scales = records.scales_of(quantising.canonical(values, format), format)
    return values[:, : format.quantised].unflatten(1, (format.groups, -1)).abs() / scales[..., None]


@pytest.mark.parametrize("name", ["v4", "v4-fnuz", "v4.1-fp4-whole", "indexer-mxfp4"])
def test_ties_reach_every_tie_and_both_its_neighbours(name):
    kind, seen = FORMATS[name].element, elements_of(name, "ties").unique()
    grid = records.value_of(torch.arange(2 ** (kind.bits - 1)), kind)
    grid = grid[grid <= kind.filled_to]
    ties = ((grid[1:] + grid[:-1]) / 2).bfloat16().view(torch.int16)
    for step in (0, 1):
        assert torch.isin((ties + step).view(torch.bfloat16).double(), seen).all()
    below = seen[torch.searchsorted(seen, ties.view(torch.bfloat16).double()) - 1]
    assert (below >= (ties - 2).view(torch.bfloat16)).all()


def test_edges_lie_at_and_just_above_448_and_past_its_half_step():
    assert {448, 450 / 2, 464 / 2, 466 / 2} <= {
        *elements_of("v4", "edges").amax(2).view(-1).tolist()
    }


def test_zeros_and_tiny_negatives_fill_whole_groups_too():
    values = staged("store", case_of("v4", "zeros"))["values"].view(16, 8, 64)
    assert (values == 0).all(2).all(1).any()
    assert not values[values == 0].signbit().any()
    values = staged("store", case_of("v4", "tiny-negatives"))["values"].view(16, 8, 64)
    tiny = values.signbit() & (values > -(2.0**-16))
    assert tiny.all(2).any()
    assert (tiny.any(2) & ~tiny.all(2)).any()
    assert (values[tiny] == 0).any()


def test_a_weight_can_carry_a_recipe_through_the_norm():
    case = case_of("v4", "ties", norm="carrying")
    inputs = staged("store", case)
    due = oracle.due_from(case, inputs).in_bfloat16()
    assert due.low.equal(due.high)
    assert due.low.abs().equal(inputs["norm_weight"].double().abs().expand(16, -1))


@pytest.mark.parametrize("order", ["scattered", "run", "ends"])
def test_slots_are_distinct_and_only_padding_names_a_dummy(order):
    case = case_of("v4", "ordinary", 0, order, 5, False, padding_slot=0, spares_slot_0=True)
    inputs = staged("store", case)
    padding = inputs["slots"] == 0
    assert (int(padding.sum()), len(inputs["slots"].unique())) == (5, 12)
    assert inputs["values"].isnan().any(1).equal(padding)
    assert oracle.bound_tokens(case, inputs).equal(~padding)


@each_format
def test_any_one_element_that_is_two_steps_off_is_named(name):
    """One step may be the other side of a tie."""
    case, format = case_of(name, "spread"), FORMATS[name]
    inputs = staged("store", case)
    held = quantising.canonical(inputs["values"], format)
    judged(case, inputs, held).expect_ties_to("even")
    off = held.clone()
    off[:, : format.element_bytes] ^= 0x22 if format.is_fp4 else 2
    seen = judged(case, inputs, off).seen
    assert (seen.not_nearest | seen.not_finite)[:, : format.quantised].all()
    held[3, 0] ^= 4
    with pytest.raises(Violation, match=f"row 3: slot {inputs['slots'][3]} holds .* column 0,"):
        judged(case, inputs, held).expect_right()


def test_each_fault_has_its_symptom():
    case, format = case_of("v4"), FORMATS["v4"]
    inputs = staged("store", case)
    held = quantising.canonical(inputs["values"], format)
    old = records.records_in(inputs["cache"], format)[inputs["slots"]]
    scales = records.scales_of(held, format) * 4
    codes = records.code_of(
        inputs["values"][:, :448] / scales.repeat_interleave(64, 1), format.element
    )
    faults = {
        "not-written": old,
        "not-finite": held.index_fill(1, torch.tensor([576]), 255),
        "wrong-value": held ^ (torch.arange(584) == 448).byte(),
        "coarse-scale": records.pack(format, codes, scales, inputs["values"][:, 448:]),
    }
    assert [symptom_of(judged(case, inputs, each)) for each in faults.values()] == [*faults]
    judged(case, inputs, held.index_fill(1, torch.tensor([583]), 9)).expect_ties_to("even")


@pytest.mark.parametrize(("largest", "is_right"), [(450, True), (464, True), (466, False)])
def test_a_scale_that_is_too_small_may_saturate_by_half_a_step(largest, is_right):
    format, values = FORMATS["v4.1-whole"], torch.full((1, 512), largest)
    held = quantising.canonical(values.clamp(max=448), format)
    assert quantising.judged(held, format, Interval.around(values)).not_nearest.all() != is_right


@each_format
@pytest.mark.parametrize("exponent", [-126, -13, -11, 0, 12, 117])
def test_a_writer_that_rounds_after_each_step_passes_at_every_size(name, exponent):
    fused = {"norm": "carrying", "rope": "angles", "hadamard": "indexer" in name}
    for options in ({}, fused):
        case = case_of(name, "edges", exponent, **options)
        inputs = staged("store", case)
        given = {"norm_weight": None, "cos_sin": None, "positions": None}
        given.update((key, tensor.clone()) for key, tensor in inputs.items())
        a_step_at_a_time(**given, format=name, epsilon=1e-6, ratio=1, hadamard=case.hadamard)
        oracle.judge(Call(case, 0, None, inputs, given, "")).expect_right()


def test_the_hadamard_matrix_is_sylvesters():
    mixed = norm_rope.mixed(Interval.around(torch.eye(128)))
    due = [[(-1) ** (row & column).bit_count() for column in range(128)] for row in range(128)]
    assert mixed.holds(torch.tensor(due).double() / 128**0.5).all()
    assert (mixed.high - mixed.low).max() < 2**-19


def writer(**keywords):
    def write(values, slots, cache, format, norm_weight, cos_sin, positions, ratio, hadamard): ...

    claims = dict.fromkeys(("repeatable", "independent_rows", "canonical", "spare_rows"), True)
    return declared(dsv4.target("store", **claims, **keywords)(write))


TARGETS = {
    "everything": writer(),
    "bare": writer(
        features=(), contiguous=True, max_rows=1, page_sizes=1, padded_pages=False, formats="v4"
    ),
    "fussy": writer(
        requires=("norm_weight", "hadamard"),
        ratios=(3, 128),
        page_sizes=(1, 1024),
        page_alignment=2044,
        any_page_stride=False,
        negative_slots=False,
        slot_zero=False,
    ),
}
TARGETS["flash"] = narrowed(TARGETS["everything"], MODELS["flash"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits(name, device):
    for clause, case in all_cases(TARGETS[name], device, 10):
        assert limits.refusal(case, TARGETS[name]) is None, clause.id


def test_a_chains_case_is_ordinary_in_every_slot():
    pool = Pool("indexer-fp8", 1024, 2, 0x21000)
    pool = replace(pool, page_stride=least_stride(pool, TARGETS["fussy"]))
    case = strategies.ordinary_case(TARGETS["fussy"], pool, 5, 3)
    inputs = staged("store", case)
    assert (limits.refusal(case, TARGETS["fussy"]), len(case.steps)) == (None, 3)
    held = records.decode(records.records_in(inputs["cache"], pool.layout), pool.layout)
    assert 1 < held.abs().max() <= 4
    assert 1 < oracle.due_from(case, inputs).most.max() < 8


@pytest.mark.parametrize(
    "change", [{"tokens": 33}, {"ratio": 2}, {"hadamard": True}, {"padding_slot": 0}, {"gap": 4}]
)
def test_a_case_that_cannot_be_staged_is_refused(change):
    with pytest.raises(BadInput):
        replace(case_of("v4"), **change)
