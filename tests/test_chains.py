"""The layer and the round trip: what they generate, what they refuse, and what a link passes on."""

import dataclasses

import pytest
import torch
from generating import all_cases

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.gather import reference as gather
from pytest_dsv4.contracts.layer import links
from pytest_dsv4.contracts.layer.cases import picked_from
from pytest_dsv4.contracts.layer.reference import STAGES
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.contracts import find_contract
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed
from pytest_dsv4.core.validation import build, loosen


def store(**limits):
    return dsv4.target("store", **limits)(lambda values, slots, cache, cos_sin, positions: None)


def attention(**limits):
    return dsv4.target("attention", **limits)(lambda q, paged_kv, indices, scale: None)


def layer(**stages):
    return declared(dsv4.pipeline(*{**STAGES, **stages}.values()))


def cases_of(target, device="cuda"):
    return [case for _, case in all_cases(target, device, 12)]


FUSSY = store(requires="cos_sin", any_page_stride=False, slot_zero=False, page_sizes=2, max_rows=6)
MAPPER = dsv4.target("slots", k=1024, page_sizes=2, compress_ratios=4)(
    lambda indices, requests, block_table, page_size, compress_ratio: None
)
CHAINS = {
    "references": layer(),
    "fussy": layer(store=FUSSY, slots=MAPPER, attention=attention(page_alignment=576, heads=64)),
    "v4.1": narrowed(layer(), MODELS["v4.1"]),
    "pro": narrowed(layer(), MODELS["pro"]),
    "trip": declared(dsv4.pipeline(STAGES["store"], gather.gather)),
    "fussy trip": declared(
        dsv4.pipeline(
            FUSSY,
            dsv4.target("gather", max_rows=1, padded_pages=False)(lambda cache, out: None),
        )
    ),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("target", CHAINS.values(), ids=CHAINS)
def test_each_case_is_within_every_stages_limits_and_survives_a_file(target, device):
    contract, cases = find_contract(target.contract), cases_of(target, device)
    assert {contract.refusal(case, target) for case in cases} == {None}
    assert [build(contract.case, loosen(case)) for case in cases] == cases


def test_a_store_meets_each_reader_of_its_formats():
    cases = cases_of(CHAINS["references"])
    assert {case.stores_keys for case in cases} == {False, True}
    for case in cases:
        reader = case.indexer.pool if case.stores_keys else case.attention.extra
        assert reader.format == case.store.pool.format


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        ({"store": store(formats="v4-fnuz")}, "no later stage reads a format and a page size"),
        ({"attention": attention(k=128)}, "share no k or no page size"),
        ({"slots": dsv4.target("slots")(lambda positions, window: None)}, "indices alone"),
    ],
)
def test_stages_that_do_not_fit_are_told_why(stages, reason):
    assert reason in find_clause("layer.padded-replay").obstacle(
        Scope(layer(**stages), "cpu", "ci")
    )


def test_a_case_whose_store_has_other_pages_than_its_reader_is_refused():
    case = cases_of(CHAINS["references"])[0]
    pool = dataclasses.replace(case.store.pool, pages=case.store.pool.pages + 1)
    with pytest.raises(BadInput, match="must share a format and their pages"):
        dataclasses.replace(case, store=dataclasses.replace(case.store, pool=pool))


def test_attention_gets_the_counted_slots_in_order_and_nothing_else():
    case = cases_of(CHAINS["references"], "cpu")[0].attention
    slots = torch.tensor([[7, -1, 3, 99], [5, 6, 8, 9]], dtype=torch.int32)
    listed = links.listed(slots, torch.tensor([3, 0]), case)
    assert listed.shape == (2, picked_from(case).k)
    assert [row[row != -1].tolist() for row in listed] == [[7, 3], []]
    assert listed[0, :2].tolist() == [7, 3]
