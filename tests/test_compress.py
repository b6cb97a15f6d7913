"""The compressor's histories, what a target sees of them, and how far its oracle can see."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch
from generating import all_cases, staged

import pytest_dsv4 as dsv4
from pytest_dsv4 import testing
from pytest_dsv4.contracts import norm_rope, quantising, records
from pytest_dsv4.contracts.compress import CONTRACT, assertions, controls
from pytest_dsv4.contracts.compress.cases import Chunk, CompressCase, Step
from pytest_dsv4.contracts.compress.reference import Compressor
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.intervals import Interval
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import AdapterError, BadInput, Violation
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed
from pytest_dsv4.harness.process.worker import Worker
from pytest_dsv4.harness.search.generating import seed_for
from pytest_dsv4.harness.search.search import Budget, Search

HISTORY = CompressCase(
    4,
    512,
    (
        Step("prefill", (Chunk(1, 6), Chunk(0, 3))),
        Step("verify", (Chunk(1, 3, rejected=2),), padding=3),
        Step("mixed", (Chunk(1, 1), Chunk(0, 5, new=True))),
    ),
    max_requests=2,
    next_n=3,
)
V4_PAGES = Pool("v4", 2, 4, 1728)


def redeclared(cls, **keywords):
    return dsv4.target("compress", **keywords)(type(cls.__name__, (cls,), {}))


def run(target, case):
    for result in testing.trial(case, target).eager():
        result.expect_right()


def test_positions_alone_tell_of_a_rejection_and_of_a_new_request():
    _, verify, mixed = (staged("compress", HISTORY, step) for step in range(3))
    assert verify["positions"][:3].tolist() == [6, 7, 8]
    assert verify["requests"][:6].tolist() == [1, 1, 1, -1, -1, -1]
    assert verify["query_start_loc"].tolist() == [0, 3, 3]
    assert verify["kv"][3:].isnan().all()
    assert mixed["positions"][:6].tolist() == [7, 0, 1, 2, 3, 4]
    assert (mixed["kv"][0] != verify["kv"][1]).float().mean() > 0.99


def test_an_entry_that_is_computed_again_keeps_its_slot_and_no_two_share_one():
    case = replace(HISTORY, pool=V4_PAGES, sink_slot=True, seed=1)
    first, verify, mixed = (staged("compress", case, step)["slots"] for step in range(3))
    assert [(slots >= 0).nonzero().flatten().tolist() for slots in (first, verify, mixed)] == [
        [3],
        [1],
        [0, 4],
    ]
    assert verify[1] == mixed[0]
    assert len({0, int(first[3]), int(mixed[0]), int(mixed[4])}) == 4


def test_warm_up_and_capture_see_only_padding_and_prefills_stay_eager():
    seen = []

    @dsv4.target("compress")
    class Watched(Compressor):
        def plan(self, phase, requests):
            seen.append((phase, int(requests.max())))

    for result in testing.trial(HISTORY, Watched).replayed():
        result.expect_right()
    assert seen == [("verify", -1), ("verify", -1), ("prefill", 1), ("verify", 1), ("mixed", 1)]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Step("decode", (Chunk(0, 1),))], "after a prefill"),
        ([Step("prefill", (Chunk(0, 3, rejected=1),))], "only drafts"),
        ([*HISTORY.steps, Step("mixed", (Chunk(0, 4, rejected=1),))], "only drafts"),
        ([*HISTORY.steps, Step("verify", (Chunk(0, 3),), padding=1)], "whole requests"),
        ([Step("prefill", (Chunk(2, 1),))], "below max_requests"),
        ([Step("prefill", (Chunk(0, 16384),))] * 5, "65536 tokens"),
    ],
)
def test_a_history_that_no_engine_could_send_is_refused(steps, message):
    with pytest.raises(BadInput, match=message):
        replace(HISTORY, steps=tuple(steps))


@pytest.mark.parametrize(
    ("device", "keywords"),
    [
        ("cuda", {"max_rows": 512, "max_requests": 33, "next_n": 16, "prefill_graphs": False}),
        ("cuda", {"requires": "cache", "any_page_stride": False, "page_alignment": 576}),
        ("cpu", {"ratios": (4, 1), "formats": "indexer-mxfp4", "slot_zero": False, "next_n": 1}),
    ],
)
def test_every_case_is_within_the_declared_limits(device, keywords):
    target = declared(redeclared(Compressor, **keywords))
    refused = {(c.id, CONTRACT.refusal(case, target)) for c, case in all_cases(target, device, 8)}
    assert {reason for _, reason in refused} == {None}, refused


@pytest.mark.parametrize(("model", "shapes"), [("pro", {4, 128}), ("v4.1", {1, 2})])
def test_a_model_keeps_to_its_own_ratios(model, shapes):
    cases = [c for _, c in all_cases(narrowed(declared(Compressor), MODELS[model]), "cpu", 3)]
    assert {case.ratio for case in cases} == shapes
    assert max(case.next_n for case in cases) <= MODELS[model].next_n


@pytest.mark.parametrize("format", [None, "v4.1-fp4-whole"])
def test_any_one_stale_token_in_128_is_seen_even_in_four_bits(format):
    steps = Step("prefill", (Chunk(0, 127),)), Step("decode", (Chunk(0, 1),))
    case = CompressCase(128, 512, steps, pool=format and Pool(format, 2, 1, 576))
    for stale in (0, 64, 126):

        @dsv4.target("compress")
        class Stale(Compressor):
            def gather(self, *arguments, stale=stale):
                self.state[0, stale] = self.state[0, stale].flip(1)
                return super().gather(*arguments)

        with pytest.raises(Violation, match="step 2, row 0: position 127 of place 0 completes"):
            run(Stale, case)


class Unturned(Compressor):
    def turn(self, latent, last):
        return latent


class Mixed(Compressor):
    def turn(self, latent, last):
        return norm_rope.mixed(Interval.around(super().turn(latent, last))).low.float()


class ThroughFp4(Compressor):
    def turn(self, latent, last):
        fp4, entries = FORMATS["v4.1-fp4-whole"], super().turn(latent, last).nan_to_num()
        return records.decode(quantising.canonical(entries.bfloat16(), fp4), fp4).float()


@pytest.mark.parametrize(
    ("keyword", "kernel", "fields"),
    [
        ("latent", Unturned, {}),
        ("hadamard", Mixed, {"width": 128, "pool": Pool("indexer-fp8", 32, 1, 4224)}),
        ("through_fp4", ThroughFp4, {"ratio": 2, "pool": replace(V4_PAGES, pages=8)}),
    ],
)
def test_a_declared_difference_is_demanded_and_an_undeclared_one_is_refused(
    keyword, kernel, fields
):
    case = replace(HISTORY, **fields)
    run(redeclared(kernel, **{keyword: True}), case)
    for target in (redeclared(kernel), redeclared(Compressor, **{keyword: True})):
        with pytest.raises(Violation) as refusal:
            run(target, case)
        assert refusal.value.symptom == "wrong-entry"


def test_slot_0_may_be_written_only_where_the_target_reserves_it():
    reserving = redeclared(controls.NoSlotIsSlot0, slot_zero=False)
    run(reserving, replace(HISTORY, pool=V4_PAGES, sink_slot=True))
    with pytest.raises(Violation, match=r"to cache\[0, 0, "):
        run(controls.NoSlotIsSlot0, replace(HISTORY, pool=V4_PAGES))


def test_entries_that_are_missing_or_packed_together_are_named():
    with pytest.raises(AdapterError, match="requires='cache'"):
        run(dsv4.target("compress")(lambda kv: None), HISTORY)
    with pytest.raises(Violation, match=r"shape \(1, 512\), not \(9, 512\)"):
        run(dsv4.target("compress")(lambda kv: torch.zeros(1, 512)), HISTORY)


@pytest.mark.parametrize("seed", range(2))
def test_rejected_drafts_shrink_to_three_steps(seed):
    clause = find_clause("compress.rejected-drafts")
    with contextlib.closing(Worker("cpu", 600)) as worker:
        found = worker.discover("pytest_dsv4.contracts.compress.controls").targets
        (target,) = (each for each in found if each.name == "controls/keeps-rejected-drafts")
        search = Search(
            functools.partial(worker.start, target, clause.id),
            worker.reset,
            Budget(16, 60, 300, seed_for(clause.id, seed), False),
        )
        case = search.run(clause.cases(Scope(target, "cpu", "ci")), ()).case
    assert len(case.steps) <= 3
    assert case.max_requests == 1
    assert any(chunk.rejected for step in case.steps for chunk in step.chunks)


@pytest.mark.parametrize("format", FORMATS)
def test_a_scripts_assertion_reads_every_format_as_the_oracle_does(format):
    layout = FORMATS[format]
    pool = Pool(format, 2, 2, round_up(2 * layout.record_bytes, 16))
    case = CompressCase(4, layout.width, (Step("prefill", (Chunk(0, 8),)),), pool=pool)
    trial = testing.trial(case, Compressor)
    next(trial.eager()).expect_right()
    known = assertions.known(Call(case, 0, declared(Compressor), trial.buffers.staged, {}, ""))
    cache = trial.outputs["cache"]
    assertions.assert_right(None, cache, **known)
    cache.flatten(1)[known["pages"][1], known["offsets"][1, 5].long()] ^= 0x24
    with pytest.raises(AssertionError, match="a stored entry is wrong"):
        assertions.assert_right(None, cache, **known)
