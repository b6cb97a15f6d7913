"""The indexer's inputs, bounds and strategies: exact where they say so, and reaching far enough."""

from dataclasses import replace

import pytest
import torch
from generating import all_cases, searched, staged

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.indexer import oracle, reference
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.indexer.limits import OFFERED, refusal
from pytest_dsv4.contracts.indexer.strategies import chained, fitted
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput, Violation
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed


def indexer(**keywords):
    def score(q, q_scales, lengths, paged_keys, keys, next_n, format): ...

    claims = dict.fromkeys(("repeatable", "independent_rows", "masks_tail"), True)
    return declared(dsv4.target("indexer", **claims, **keywords)(score))


EVERYTHING = indexer()
TARGETS = {
    "everything": EVERYTHING,
    "flat": indexer(features="keys", heads=128, max_rows=1, max_length=1024, contiguous=True),
    "fussy": indexer(
        requires=("paged_keys", "q_scales"),
        page_sizes=(1, 1024),
        page_alignment=2044,
        next_n=(3, 8),
        max_rows=300,
        max_length=10000,
    ),
    "dense": indexer(padded_pages=False, formats="indexer-fnuz", next_n=6, max_rows=5),
    "v4.1": narrowed(EVERYTHING, MODELS["v4.1"]),
}


def call_on(target=EVERYTHING, requests=2, lengths=(200, 70), page_size=64, **fields):
    case = fitted(target, requests, (lengths,), page_size, **fields)
    return Call(case, 0, target, staged("indexer", case), {}, "")


def judged(call, scores):
    wide = torch.nn.functional.pad(scores, (0, call.case.max_seq_len - scores.shape[1]))
    return oracle.judge(call._replace(outputs={"scores": wide}))


def operands(call):
    keys = oracle.keys_in(call)[oracle.slots_in(call, oracle.live_in(call))]
    return oracle.queries_in(call), keys, call.inputs["weights"].double()


def on_tensor_cores(q, keys):
    """Each step cuts 32 products and the accumulator to 13 bits below the largest of them."""
    total = q.new_zeros(len(q), q.shape[1], keys.shape[1], 1)
    for products in (q[:, :, None] * keys[:, None]).split(32, 3):
        addends = torch.cat((total, products), 3)
        largest = addends.abs().amax(3, keepdim=True).clamp(min=2.0**-99)
        unit = records.power_of_two(records.exponent_of(largest) - 13)
        total = ((addends / unit).floor() * unit).sum(3, keepdim=True)
    return total[..., 0]


@pytest.mark.parametrize("format", OFFERED)
@pytest.mark.parametrize("values", ["exact", "fine", "ordinary"])
def test_fp8_tensor_cores_and_fp32_sums_are_within_the_bound(format, values):
    call = call_on(lengths=(40, 9), format=format, values=values, heads=128)
    q, keys, weights = operands(call)
    dots = on_tensor_cores(q, keys)
    result = judged(call, (dots.float().relu() * weights.float()[..., None]).cumsum(1)[:, -1])
    result.expect_right()
    assert dots.equal(q @ keys.mT) == (values != "ordinary" or "mxfp4" in format)
    assert result.bound.any() == (values != "exact")


@pytest.mark.parametrize("format", OFFERED)
def test_fine_values_have_nearly_every_code_of_their_type(format):
    call = call_on(requests=8, format=format, values="fine")
    layout = call.case.layout
    keys = records.records_in(call.inputs["paged_keys"], layout)
    for held in (call.inputs["q"].view(torch.uint8), keys):
        codes = records.codes_of(held, layout).unique()
        assert len(codes) >= 2**layout.element.bits - 3  # but for NaN and -0
        assert records.value_of(codes, layout.element).max() == layout.element.largest


@pytest.mark.parametrize("page_size", [64, 0])
@pytest.mark.parametrize("format", ["indexer-fp8", "indexer-mxfp4"])
def test_a_neighbours_query_keys_or_weights_change_nearly_every_score(format, page_size):
    call = call_on(requests=3, lengths=(200,), page_size=page_size, format=format)
    due, _ = oracle.scores_due(call)
    for name in ("q", "weights", "block_table" if page_size else "row_starts"):
        rolled = call.inputs[name].view(torch.uint8) if name == "q" else call.inputs[name]
        mixed, _ = oracle.scores_due(call._replace(inputs={**call.inputs, name: rolled.roll(1, 0)}))
        assert (mixed != due).float().mean() > 0.98


def test_the_oracle_names_the_first_wrong_column_and_leaves_the_tail_free():
    call = call_on()
    scores = oracle.scores_due(call)[0].float()
    scores[1, 70:] = torch.nan
    judged(call, scores).expect_right()
    scores[1, 69] = scores[1, 69].nextafter(torch.tensor(torch.inf))
    with pytest.raises(Violation, match=r"row 1: column 69 is .*; 1 of its 70 columns are wrong"):
        judged(call, scores).expect_right()


@pytest.mark.parametrize("shape", [(2, 255), (1, 256), (512,)])
def test_too_few_scores_are_a_violation(shape):
    with pytest.raises(Violation, match=r"not \(2, 256 or more\)"):
        oracle.judge(call_on()._replace(outputs={"scores": torch.zeros(shape)}))


def test_a_rounding_to_bfloat16_passes_only_where_it_is_declared():
    rounded = oracle.scores_due(call_on())[0].bfloat16()
    judged(call_on(indexer(bfloat16="scores")), rounded).expect_right()
    with pytest.raises(Violation):
        judged(call_on(), rounded).expect_right()
    with pytest.raises(Violation):
        judged(call_on(indexer(bfloat16="scores")), rounded * (1 + 2**-6)).expect_right()


def test_drafts_see_the_keys_that_were_complete():
    case = IndexerCase(1, 32, 64, ((8,),), flat_keys=8, per_request=4)
    assert case.lengths(0) == [5, 6, 7, 8]
    assert replace(case, ratio=4).lengths(0) == [1, 1, 1, 2]
    assert replace(case, steps=((2,),)).lengths(0) == [0, 0, 1, 2]


def test_only_unused_slots_hold_nan():
    call = call_on(nan_unused=True)
    assert oracle.keys_in(call).isfinite().all(1).sum() == 200 + 70
    assert oracle.scores_due(call)[0].isfinite().all()


def test_the_pinned_far_page_is_the_first_whose_offset_wraps():
    (case,) = find_clause("indexer.huge-offsets").pinned(Scope(EVERYTHING, "cpu", "ci"))
    assert (case.pool.first_page, case.pool.page_stride) == (1994, 1_077_120)


def test_a_chains_case_takes_any_lengths():
    target = declared(reference.Paged)
    case = chained(target, 4, 150, Pool("indexer-fp8", 64, 7, 8640), per_request=2)
    assert refusal(case, target) is None
    given = staged("indexer", case)
    given["lengths"].copy_(torch.tensor([150, 0, 3, 149]))
    named = (given[name] for name in ("q", "weights", "lengths"))
    scores = reference.score(*named, 150, given["paged_keys"], given["block_table"])
    oracle.judge(Call(case, 0, target, given, {"scores": scores}, "")).expect_right()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": ((65,),)}, "max_seq_len keys at most"),
        ({"flat_keys": 7}, "must hold the longest row"),
        ({"grouped": True}, "only a block table"),
        ({"plain_scales": True, "values": "exact"}, "are not exact"),
        ({"requests": 2**20}, "tokens"),
    ],
)
def test_a_bad_case_is_refused(change, message):
    with pytest.raises(BadInput, match=message):
        replace(IndexerCase(1, 32, 64, ((8,),), flat_keys=8), **change)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits(name, device):
    for clause, case in all_cases(TARGETS[name], device, 8):
        assert refusal(case, TARGETS[name]) is None, clause.id


def test_a_search_on_a_gpu_has_work_below_near_and_far_above_its_sms():
    def pieces(clause):
        cases = searched(find_clause(clause), Scope(declared(reference.Paged), "cuda", "ci"), 0)
        return {sum(-(-n // 256) for n in c.lengths(0)[c.next_n - 1 :: c.next_n]) for c in cases}

    assert {0, 1} <= pieces("indexer.little-work")
    much = pieces("indexer.much-work")
    assert much & {*range(128, 137)}
    assert max(much) > 4 * 132
