"""Attention's inputs and oracle: exact in both layouts, and sensitive to every key."""

from dataclasses import replace

import pytest
import torch
from generating import all_cases, staged

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.attention.cases import AttentionCase, Row
from pytest_dsv4.contracts.attention.oracle import Attended, keys_named
from pytest_dsv4.contracts.metadata import reference as metadata
from pytest_dsv4.contracts.topk import reference as topk
from pytest_dsv4.core.contracts import find_contract
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import Violation

CASE = AttentionCase(1, 8, 512, 640, ((Row(512, 512),),))


def inputs_of(case):
    return staged("attention", case)


def attended(inputs, keys):
    """What an exact kernel would give, if it used these slots."""
    kv, named = inputs["kv"].double()[keys], keys_named(inputs["indices"], None, len(inputs["kv"]))
    out = (inputs["q"].double() @ kv.T * CASE.scale).softmax(2) @ kv
    return Attended(inputs["q"], inputs["clean_kv"], named, CASE.scale, None, out.bfloat16())


@pytest.mark.parametrize("cache", ["spikes", "dense"])
def test_both_layouts_hold_the_same_values(cache):
    case = replace(CASE, cache=cache, junk="nan")
    pages = inputs_of(replace(case, page_size=64, page_stride=37440))["paged_kv"].flatten(1)
    data, scales = pages[:, : 64 * 576].reshape(-1, 576), pages[:, 64 * 576 :].reshape(-1, 8)
    factors = scales[:, :7].view(torch.float8_e8m0fnu).float().repeat_interleave(64, 1)
    scaled = data[:, :448].view(torch.float8_e4m3fn).float() * factors
    values = torch.cat((scaled, data[:, 448:].contiguous().view(torch.bfloat16)), 1)

    dense = inputs_of(case)["kv"].float()
    torch.testing.assert_close(values, dense, rtol=0, atol=0, equal_nan=True)
    assert dense.isnan().all(1).sum() == 640 - 512
    assert dense[[0, -1]].isnan().all()


@pytest.mark.parametrize("k", [512, 2048])
def test_any_one_key_that_is_missing_or_doubled_moves_the_output_far_past_the_bound(k):
    inputs = inputs_of(AttentionCase(1, 8, k, 2 * k, ((Row(k, k),),)))
    kv = inputs["clean_kv"].double()[inputs["indices"][0].long()]
    shares = (inputs["q"][0].double() @ kv.T * CASE.scale).softmax(1)
    _, (due,), (bound,) = attended(inputs, []).exact
    for sign in (-1, 1):
        share = sign * shares[:, :, None]
        moved = (due[:, None] + share * kv) / (1 + share) - due[:, None]
        assert (moved.abs() / bound[:, None]).amax((0, 2)).min() > {512: 10, 2048: 4}[k]


def test_the_oracle_names_the_key_that_is_missing():
    inputs = inputs_of(CASE)
    keys = inputs["indices"][0].long()
    attended(inputs, keys).expect_within_bound()
    with pytest.raises(Violation, match=f"of its 512 keys, slot {keys[0]} should count most"):
        attended(inputs, keys[1:]).expect_within_bound()


@pytest.mark.parametrize("value", [1e-30, torch.nan])
def test_an_empty_row_must_be_exactly_zero(value):
    result = attended(inputs_of(replace(CASE, steps=((Row(0, 512),),))), [])
    result.expect_within_bound()
    result.out[0, 3, 7] = value
    with pytest.raises(Violation, match="row 0: it has no key, but head 3, column 7 is"):
        result.expect_within_bound()


@pytest.mark.parametrize("holes", ["trailing", "leading", "middle", "scattered"])
def test_a_row_is_what_its_recipe_says(holes):
    inputs = inputs_of(
        replace(CASE, tokens=3, lengths=True, steps=((Row(9, 40, holes, "unnamed"),),))
    )
    for row in inputs["indices"]:
        keys, past = row[:40][row[:40] >= 0], row[40:].long()
        assert len(keys.unique()) == len(keys) == 9
        assert not keys_named(inputs["indices"], inputs["lengths"], CASE.slots)[:, past].any()
        places = (row[:40] >= 0).nonzero().flatten().tolist()
        runs = {
            "trailing": range(9),
            "leading": range(31, 40),
            "middle": (*range(4), *range(35, 40)),
        }
        assert [name for name, run in runs.items() if places == list(run)] == [holes] * (
            holes in runs
        )


def attention(**keywords):
    def attend(q, kv, indices, scale, lengths, sink, paged_kv): ...

    claims = dict.fromkeys(("repeatable", "independent_rows", "same_bits_when_padded"), True)
    return dsv4.target("attention", **claims, **keywords)(attend)


TARGETS = {
    "everything": attention(),
    "bare": attention(features=(), contiguous=True, heads=128, k=16, max_rows=1),
    "fussy": attention(
        requires=("paged_kv", "lengths"),
        heads=(64, 128),
        page_sizes=(1, 1024),
        page_alignment=2046,
        k=(512, 4096),
        nan_past_lengths=False,
        wild_past_lengths=False,
    ),
}
TARGETS["step"] = dsv4.pipeline(metadata.varlen, topk.per_row, TARGETS["everything"])
TARGETS["fussy step"] = dsv4.pipeline(metadata.native, topk.per_row, TARGETS["fussy"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits(name, device):
    target = declaration(TARGETS[name])
    for clause, case in all_cases(target, device, 20):
        assert find_contract(target.contract).refusal(case, target) is None, clause.id
