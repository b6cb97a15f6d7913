"""The gather's inputs reach what their clauses say, and its oracle tells faults apart."""

from dataclasses import replace

import pytest
import torch
from generating import all_cases, staged

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts import paging, records
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.gather import reference
from pytest_dsv4.contracts.gather.cases import GatherCase, Request
from pytest_dsv4.contracts.gather.limits import refusal
from pytest_dsv4.contracts.gather.oracle import judge, tokens_due
from pytest_dsv4.contracts.gather.strategies import reading_all
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.pools import Pool, pool_for
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput, Violation
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed

REFERENCE = declared(reference.gather)
CASE = GatherCase(
    Pool("v4", 2, 6, 1728), 2, ((Request(5, 2), Request(2)),), gather_lengths=True, offset=1
)


def gather(**keywords):
    def copy(cache, format, block_table, lengths, out, gather_lengths, offset): ...

    return declared(dsv4.target("gather", **keywords)(copy))


def judged(case, inputs, out):
    return judge(Call(case, 0, REFERENCE, inputs, {"out": out}, ""))


def held(name, contents, slots=64):
    case = GatherCase(pool_for(REFERENCE, name, slots, slots), 1, ((Request(1),),), contents)
    return case, records.records_in(staged("gather", case)["cache"], FORMATS[name])


def test_the_oracle_on_a_page_written_by_hand():
    case = GatherCase(Pool("indexer-mxfp4", 2, 2, 136), 1, ((Request(3, 1),),), gather_lengths=True)
    inputs = staged("gather", case)
    inputs["block_table"].copy_(torch.tensor([[1, 0]]))
    pages = inputs["cache"].zero_().view(2, 136)
    pages[1, 64], pages[1, 132] = 0xF1, 128  # token 1: 0.5 and -6, times 2
    pages[0, 63], pages[0, 131] = 0x50, 125  # token 2: 0 and 3, times 1/4
    out = torch.zeros_like(inputs["out"])
    out[0, 0, 0], out[0, 0, 1], out[0, 1, 127] = 1, -12, 0.75
    assert judged(case, inputs, out).due.equal(out)


@pytest.mark.parametrize(
    ("spoil", "symptom", "seen"),
    [
        (
            lambda out: out[0, 2].fill_(torch.nan),
            "unwritten",
            r"out\[0, 2\] is for token 3, in place 1",
        ),
        (lambda out: out[1, 1].copy_(out[0, 1]), "other-slot", "holds the record in place 0 of"),
        (
            lambda out: out[1, 2].view(torch.int16)[511].add_(1),
            "value",
            "column 511 is .*; 1 of its",
        ),
    ],
)
def test_each_fault_has_its_symptom(spoil, symptom, seen):
    inputs = staged("gather", CASE)
    out = judged(CASE, inputs, inputs["out"]).due
    judged(CASE, inputs, out).expect_right()
    spoil(out)
    with pytest.raises(Violation, match=seen) as raised:
        judged(CASE, inputs, out).expect_right()
    assert raised.value.symptom == symptom


def test_the_oracle_goes_by_the_tensors_and_not_by_the_recipe():
    inputs = staged("gather", CASE)
    inputs["lengths"][0], inputs["gather_lengths"][:] = 4, torch.tensor([1, 0])
    assert tokens_due(CASE, inputs).tolist() == [[-1, 3, -1, -1], [-1] * 4]


@pytest.mark.parametrize("name", FORMATS)
def test_the_records_hold_what_their_contents_say(name):
    format, least = FORMATS[name], 2.0**-126
    every_code = torch.arange(2**format.element.bits)
    finite = every_code[records.value_of(every_code, format.element).isfinite()]
    assert records.codes_of(held(name, "codes")[1], format).unique().equal(finite)
    assert records.decode(held(name, "nan")[1], format).isnan().any()
    for contents in ("codes", "extreme", "subnormal"):
        case, each = held(name, contents)
        values = records.decode(each, format)
        rounded, tiny = (
            values.to(getattr(torch, case.dtype)),
            (values != 0) & (values.abs() < least),
        )
        assert rounded.isfinite().all()
        assert format.scale == "fp32" or rounded.double().equal(values)
        assert tiny.any() == (contents == "subnormal" and format.scale != "e4m3")


def test_every_scale_byte_is_met():
    scales = (
        held("v4.1-whole", contents, 256)[1][:, 512:]
        for contents in ("extreme", "subnormal", "nan")
    )
    assert torch.cat([*scales]).unique().tolist() == list(range(256))


@pytest.mark.parametrize("wild", [False, True])
def test_requests_meet_only_in_their_shared_pages(wild):
    pool = Pool("indexer-mxfp4", 2, 9, 144, first_page=5)
    batch = (Request(6), Request(9, 5))
    case = GatherCase(pool, 2, (batch,), gather_lengths=True, shared_pages=1, wild_entries=wild)
    first, second = staged("gather", case)["block_table"].tolist()
    assert first[0] == second[2]
    assert len({*first[:3], *second[2:]} & {*range(5, 14)}) == 5
    assert {page in range(5, 14) for page in first[3:] + second[:2]} == {not wild}


@pytest.mark.parametrize("pages", [1, 2, 7])
def test_a_chains_case_reads_each_slot_once(pages):
    target = gather(requires="gather_lengths", max_rows=2)
    pool = replace(pool_for(target, "indexer-fp8", 32, 32 * pages), first_page=3)
    inputs = staged("gather", case := reading_all(pool, target))
    tokens = tokens_due(case, inputs)
    slots = paging.slots_at(inputs["block_table"], tokens.clamp(min=0), 32)[tokens >= 0]
    assert sorted(slots.tolist()) == list(range(96, 96 + pool.slots))
    assert refusal(case, target) is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gather_lengths": False}, "only gather_lengths can skip"),
        ({"steps": ((Request(2, 3),),)}, "skipped <= length"),
        ({"offset": 2**20}, "out has at most"),
        ({"gap_rows": -1}, "gap_rows must not be negative"),
    ],
)
def test_a_case_that_cannot_be_is_refused(fields, message):
    with pytest.raises(BadInput, match=message):
        replace(CASE, **fields)


TARGETS = {
    "everything": gather(),
    "bare": gather(features=(), contiguous=True, padded_pages=False, max_rows=1, max_length=3),
    "fussy": gather(
        requires="gather_lengths", page_sizes=(1, 1024), page_alignment=2044, max_rows=9
    ),
    "flash": narrowed(gather(), MODELS["flash"]),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits(name, device):
    for clause, case in all_cases(TARGETS[name], device, 10):
        assert refusal(case, TARGETS[name]) is None, clause.id
