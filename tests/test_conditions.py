"""Fences, the interpreter's bounds, poisoned allocations and loads, and how they are stored."""

import ctypes
import json
import sys
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from generating import searched

import pytest_dsv4 as dsv4
from pytest_dsv4 import testing
from pytest_dsv4.contracts import conditioned
from pytest_dsv4.contracts.topk import reference
from pytest_dsv4.contracts.topk.cases import Row, TopkCase
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.conditions import Conditions
from pytest_dsv4.core.contracts import REFERENCES
from pytest_dsv4.core.errors import BadInput, NotRun, Violation
from pytest_dsv4.harness.cpu import bounds
from pytest_dsv4.harness.process.loading import discover
from pytest_dsv4.harness.run import mappings
from pytest_dsv4.harness.run.allocations import Allocations
from pytest_dsv4.harness.run.guards import Fence, Guarded
from pytest_dsv4.report.cases import case_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CPU = torch.device("cpu")
CASE = TopkCase(512, 1000, 1000, 1000, ((Row(1000), Row(5), Row(1000)),))

CARELESS = """
import triton
import triton.language as tl

@triton.jit
def peek(source, at, sink):
    tl.store(sink, tl.load(source + at))

@triton.jit
def poke(scratch, at):
    tl.store(scratch + at, 1)
"""


def under(target, case=CASE, **conditions):
    trial = testing.trial(replace(case, conditions=Conditions(**conditions)), target)
    conditioned.unharmed(trial)
    return trial


def select(scores, lengths, out):
    for row, length in enumerate(lengths.tolist()):
        picks = scores[row, :length].topk(min(length, out.shape[1])).indices
        out[row].fill_(-1)[: len(picks)] = picks


@triton.jit
def peek(source, at, sink):
    tl.store(sink, tl.load(source + at))


@pytest.mark.parametrize(
    ("shape", "dtype", "alignment", "slack"),
    [
        ((4,), torch.int32, 16, 0),
        ((3,), torch.int32, 16, 4),
        ((3, 1024), torch.float32, 512, 0),
        ((3, 7), torch.bfloat16, 16, 6),
    ],
)
def test_a_fenced_buffer_keeps_its_alignment_and_is_as_near_as_that_allows(
    shape, dtype, alignment, slack
):
    at_end, at_start = (
        Guarded("x", shape, dtype, CPU, 0, fence=Fence(side, 16, 0)).tensor
        for side in ("end", "start")
    )
    assert at_end.data_ptr() % alignment == at_start.data_ptr() % 4096 == 0
    assert -(at_end.data_ptr() + at_end.nbytes) % 4096 == slack
    assert at_end.untyped_storage().nbytes() == at_end.nbytes


def test_rows_that_are_far_apart_cost_little_and_are_guarded():
    buffer = Guarded("x", (17, 10), torch.float32, CPU, 7, 2**28, writable=True)
    assert buffer.tensor.stride(0) == 2**28
    assert buffer.wholes[0].nbytes < 2**20
    buffer.tensor[16] = 1
    buffer.check()
    buffer.tensor.as_strided((17, 11), (2**28, 1))[16, 10] = 1
    with pytest.raises(Violation, match=r"the gap after x\[16, 9\]"):
        buffer.check()


def test_the_gaps_between_own_pages_are_covered_exactly_once():
    own = [range(0, 1), range(130, 132), range(132, 133)]
    runs = sorted([*own, *mappings._between(own, 300)], key=lambda run: run.start)
    assert [page for run in runs for page in run] == list(range(300))
    assert len(runs) < 25


def test_a_gpu_fence_without_cuda_bindings_is_not_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(mappings, "_driver", mappings._driver.__wrapped__)
    monkeypatch.setattr(mappings.accelerator, "nvidia_architecture", lambda device: 90)
    with pytest.raises(NotRun, match=r"need cuda-bindings: pip install 'pytest-dsv4\[gpu\]'"):
        mappings.page_size.__wrapped__(torch.device("cuda"))


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    ("at", "seen"),
    [(3000, "4 bytes past the end"), (-3, "12 bytes before the start"), (2**30, "4294955300 ")],
)
def test_the_interpreter_names_the_line_the_argument_and_the_distance(at, seen):
    @dsv4.target("topk")
    def careless(scores, lengths, out):
        peek[(1,)](scores, at, scores.new_empty(1))
        select(scores, lengths, out)

    line = peek.fn.__code__.co_firstlineno + 2
    with pytest.raises(
        Violation, match=rf"a load reaches {seen}.* source .*\.py:{line}\)"
    ) as found:
        under(careless, fence="end")
    assert (found.value.kind, found.value.symptom) == ("crash", "reads-source")


@pytest.mark.usefixtures("interpreter")
def test_whole_vectors_may_be_read_as_far_as_they_are_declared():
    def reading(at):
        @dsv4.target("topk", vector_bytes=16)
        def careful(scores, lengths, out):
            peek[(1,)](lengths, at, lengths.new_empty(1))
            select(scores, lengths, out)

        return careful

    assert under(reading(6), fence="end").subject.worked
    with pytest.raises(Violation, match="4 bytes past the end"):
        under(reading(7), fence="end")


@pytest.mark.usefixtures("interpreter")
def test_a_pointer_may_be_chosen_among_arguments_or_made_from_an_integer():
    @triton.jit
    def roundabout(first, second, addresses, out):
        lane = tl.arange(0, 2)
        chosen = tl.load(tl.where(lane == 0, first, second))
        tl.store(out + lane, chosen + tl.load(tl.load(addresses).to(tl.pointer_type(tl.int64))))

    first, second, hidden, out = *(torch.tensor([n]) for n in (1, 2, 10)), torch.zeros(2).long()
    with bounds.checking_loads(True):
        roundabout[(1,)](first, second, torch.tensor([hidden.data_ptr()]), out)
    assert out.tolist() == [11, 12]


def test_a_case_in_a_graph_has_torchs_alignment():
    scope = Scope(discover(REFERENCES)[0], "cuda", "ci")
    cases = searched(find_clause(f"{scope.target.contract}.bounds"), scope, seed=0)
    seen = {(case.conditions.graph, case.conditions.alignment) for case in cases}
    assert seen == {(False, 16), (True, 512)}


def test_a_target_that_needs_torchs_alignment_raises_no_alarm():
    @dsv4.target("topk")
    def aligned(scores, lengths, out):
        if lengths.data_ptr() % 64:
            raise ValueError("misaligned")
        select(scores, lengths, out)

    assert under(aligned, fence="end").subject.worked


def test_a_fault_that_needs_no_conditions_is_left_to_its_own_clause():
    @dsv4.target("topk")
    def raises(scores, lengths, out):
        raise ValueError

    @dsv4.target("topk")
    def wrong(scores, lengths, out):
        out.fill_(0)

    assert under(wrong, poison=255).subject.worked
    assert not under(raises, fence="end").subject.worked


def test_what_an_operator_allocates_is_poisoned_and_what_it_sets_is_kept():
    @torch.library.custom_op("dsv4_tests::scratch", mutates_args=())
    def scratch(like: torch.Tensor) -> torch.Tensor:
        return like.new_empty(2)

    like = torch.ones(1, dtype=torch.int32)
    with Allocations(255, CPU):
        assert scratch(like).tolist() == [-1, -1]
        assert torch.full((2,), 3).resize_(9)[:2].tolist() == [3, 3]
        assert torch.empty_strided((2, 3), (1, 2)).stride() == (1, 2)


def test_native_code_that_overruns_a_kept_workspace_is_seen_on_a_later_call():
    with (allocations := Allocations(255, CPU)):
        kept, dropped = torch.zeros(3, dtype=torch.int32), torch.empty(5)
    del dropped
    allocations.check()
    assert len(allocations._blocks) == 1
    ctypes.memset(kept.data_ptr() + 12, 0, 1)
    with pytest.raises(Violation, match=r"byte 1 past the end of the int32 \[3\] .* zeros at .*py"):
        allocations.check()


@pytest.mark.usefixtures("interpreter")
def test_scratch_is_poisoned_again_in_each_replay():
    @dsv4.target("topk")
    def only_clears_when_eager(scores, lengths, out):
        extra = torch.empty_like(lengths)
        if not torch.cuda.is_current_stream_capturing():
            extra.zero_()
        reference.select_per_row(scores, lengths + extra, out, 1000)
        extra.zero_()

    under(only_clears_when_eager, poison=255)
    with pytest.raises(Violation, match=r"replay 1.* starts as 0") as found:
        under(only_clears_when_eager, poison=255, graph=True)
    assert found.value.symptom == "uncleared"


def test_equal_summaries_never_hide_a_wrong_selection():
    scores = torch.tensor([[5.0, 3, 3, 3, 1, 9]])

    def judged(picks):
        result = Selection(scores, torch.tensor([0]), torch.tensor([5]), torch.tensor([picks]))
        return result.summary().tolist(), not list(conditioned._failures_among([result]))

    choices = torch.cartesian_prod(*[torch.arange(-2, 7)] * 3).tolist()
    right, _ = judged([0, 1, 2])
    assert all((summary == right) == passes for summary, passes in map(judged, choices))


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"fence": "middle"}, "unknown value of fence"),
        ({"fenced": "scores"}, "fenced needs a fence"),
        ({"poison": 256}, "poison must be 0 to 255"),
        ({"load": "traffic", "calls": 10**6}, "calls must be 1 to 1024"),
        ({"alignment": 3}, "alignment must be 16 or 512"),
    ],
)
def test_bad_conditions(conditions, message):
    case = {"k": 1, "width": 4, "stride": 4, "max_seq_len": 4, "steps": [[]]}
    with pytest.raises(BadInput, match=message):
        case_for("topk.bounds", {**case, "conditions": conditions})


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_at_a_fence_names_its_buffer_and_a_replay_and_a_known_entry_repeat_it(repo, device):
    repo.write("careless.py", CARELESS)
    repo.targets(
        """
        import ctypes, careless

        @dsv4.target("topk", capturable=False)
        def peeks(scores, lengths, out):
            if lengths.is_cuda:
                careless.peek[(1,)](lengths, -1, lengths.new_zeros(1))
            else:  # as native code would
                ctypes.string_at(lengths.data_ptr() - 4, 4)
            my_library.top_k(scores, lengths, out)
        """
    )
    chosen = ("--dsv4-target=targets.py", f"--dsv4-device={device}", "--dsv4-shrink-time=0")
    clauses = ("-k", "topk.bounds or topk.zero-length", "--dsv4-profile=ci")
    assert repo.run(*chosen, *clauses, "--dsv4-write-known=known.toml").ret == 1
    assert repo.results()["topk.zero-length", "peeks"]["outcome"] == "pass"
    found = repo.results()["topk.bounds", "peeks"]
    assert found["kind"] == "crash"
    assert found["detail"].endswith("with the start of lengths against an unmapped page")
    saved = json.loads((repo.path / found["case_file"]).read_text())
    assert (saved["format"], saved["case"]["conditions"]["fenced"]) == (4, "lengths")

    assert repo.run(*chosen, f"--dsv4-replay={found['case_file']}").ret == 1
    assert repo.results()["topk.bounds", "peeks"]["detail"] == found["detail"]
    assert repo.run(*chosen, *clauses, "--dsv4-known=known.toml").ret == 0
    assert repo.results()["topk.bounds", "peeks"]["outcome"] == "known"


def test_a_store_outside_scratch_never_reaches_the_heap_in_any_clause(repo):
    repo.write("careless.py", CARELESS)
    repo.targets(
        """
        import careless

        @dsv4.target("topk")
        def pokes(scores, lengths, out):
            careless.poke[(1,)](lengths.new_empty(100), 100)
            my_library.top_k(scores, lengths, out)
        """
    )
    repo.run("--dsv4-target=targets.py", "-k", "topk.zero-length")
    found = repo.results()["topk.zero-length", "pokes"]
    assert (found["kind"], found["symptom"]) == ("stray-write", "writes-scratch")
    assert found["detail"].startswith(
        "a store reaches 4 bytes past the end of the argument scratch"
    )
    assert found["detail"].endswith("careless.py:11)")


@pytest.mark.gpu
def test_a_race_is_reported_with_its_rate_and_its_replay_has_the_load(repo):
    chosen = ("--dsv4-device=cuda", "--dsv4-target=controls/router-early-barrier")
    repo.run(*chosen, "-k", "under-load", "--dsv4-profile=ci", "--dsv4-shrink-time=1")
    (found,) = repo.report()["results"]
    assert 0 < found["failure_rate"] <= 1
    assert repo.run(*chosen, f"--dsv4-replay={found['case_file']}").ret == 1
    assert "calls beside" in repo.report()["results"][0]["detail"]
