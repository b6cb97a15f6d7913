"""The suite's metadata and gate verdicts on released engines, on a CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

PAIR = ("vllm-0.27.1", "vllm-0.28.0")
UNCLAMPED = {(path, "short-lengths") for path in ("flattened", "sm100", "prefill-chunks")}
SINCE_0_35 = UNCLAMPED | {
    (path, clause)
    for path in ("flattened", "sm100", "hopper-builder", "sm100-sparse")
    for clause in ("short-lengths", "oversized-buckets")
}


def violated(results):
    return {
        (target.partition("/")[2], clause.partition(".")[2])
        for (target, clause), result in results.items()
        if result["outcome"] == "violation"
    }


def gate_outcomes(results):
    return {c: r["outcome"] for (target, c), r in results.items() if target == "vllm/gate"}


def test_vllm_0_27_1_gives_padding_a_negative_length_on_its_native_path(release):
    # Its runner never pads to a bucket, so that it mishandles one is no violation.
    clauses = "metadata.padding-requests or context-lengths or token-padding or gate"
    results = release("vllm-0.27.1").verdicts("cpu", "--dsv4-target=vllm", "-k", clauses)

    assert violated(results) == {("native", "padding-requests")}
    assert "got [4, 5, -1, 0]" in results["vllm/native", "metadata.padding-requests"]["detail"]
    assert set(gate_outcomes(results).values()) == {"not-run"}
    assert (
        results["vllm/gate", "gate.disabled"]["detail"]
        == "vllm 0.27.1 has no adaptive verification"
    )

    script = results["vllm/native", "metadata.padding-requests"]["script_file"]
    command = [sys.executable, script]
    runs = (subprocess.run(command, env=release(n).environment, check=False) for n in PAIR)
    assert [run.returncode for run in runs] == [1, 0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm-0.28.0", UNCLAMPED | {("prefill-chunks", "no-tokens")}),
        ("vllm-0.35.0", SINCE_0_35),
        ("vllm-0.36.0", SINCE_0_35),
    ],
)
def test_later_vllm_fails_only_on_input_that_its_runner_does_not_send(release, name, expected):
    engine = release(name)
    results = engine.verdicts("cpu", "--dsv4-target=vllm", "-m", "metadata or gate")

    assert violated(results) == expected
    assert results["vllm/native", "metadata.padding-requests"]["outcome"] == "pass"
    assert results["vllm/sm100", "metadata.varlen-graphs"]["outcome"] == "pass"
    assert "got [4, 5, -1, 0]" in results["vllm/sm100", "metadata.short-lengths"]["detail"]
    outcomes = gate_outcomes(results)
    bounded = outcomes.pop("gate.bounded-graphs")
    assert (set(outcomes.values()), bounded) == ({"pass"}, "not-run" if name in PAIR else "pass")

    assert engine.unconfirmed(results) == []


def test_a_call_into_deep_gemm_is_simulated_or_else_the_adapters_fault(release, tmp_path):
    engine = release("vllm-0.36.0")
    callers = ("vllm/utils/deep_gemm.py", "vllm/v1/attention/backends/mla/indexer.py")
    renamed = engine.edited(tmp_path, *((file, "get_num_sms", "count_sms") for file in callers))
    check = "dsv4/test_metadata.py::metadata.padding-requests[vllm/native]"
    runs = (each.results("cpu", "--dsv4-target=vllm/native", check) for each in (engine, renamed))
    assert [result["outcome"] for run in runs for result in run.values()] == ["pass", "error"]


def test_a_fork_that_only_flips_the_claim_is_caught(release):
    fork = Path(__file__).with_name("vllm_fork.py")
    clause = "dsv4/test_metadata.py::metadata.device-query-lengths"
    results = release("vllm-0.28.0").verdicts("cpu", f"--dsv4-target={fork}", clause)
    assert violated(results) == {("flattened", "device-query-lengths")}


def test_sglang_gives_padding_a_negative_length_in_two_producers(release):
    engine = release("sglang-1.0.1")
    results = engine.verdicts("cpu", "--dsv4-target=sglang", "-m", "metadata")
    assert {target for target, _ in violated(results)} == {"expand-prefill", "expand-uniform"}
    assert engine.unconfirmed(results) == []
    assert "-1, 0, 1]" in results["sglang/expand-prefill", "metadata.padding-requests"]["detail"]
    for result in results.values():
        assert result["outcome"] != "violation" or "sees -" in result["detail"]


@pytest.mark.parametrize(
    ("name", "outcome"), [("flashinfer-0.6.18", "violation"), ("flashinfer-0.7.1", "pass")]
)
def test_flashinfer_clamps_its_lengths_from_0_7(release, name, outcome):
    results = release(name).verdicts("cpu", "--dsv4-target=flashinfer", "-m", "metadata")
    assert results["flashinfer/varlen-lengths", "metadata.padding-requests"]["outcome"] == outcome
    for result in results.values():
        assert result["outcome"] != "violation" or "sees -" in result["detail"]


@pytest.mark.parametrize(
    "target", ["vllm/flattened", "vllm/hopper-builder", "sglang/expand-prefill"]
)
def test_the_second_opinion_passes_an_ordinary_batch(release, target):
    engine = release("vllm-0.35.0" if target.startswith("vllm") else "sglang-1.0.1")
    batch = {"lengths": [9, 5], "queries": [3, 2], "num_tokens": 6, "max_query_len": 3}
    case = {"next_n": 3, "max_requests": 2, "max_tokens": 6, "steps": [batch], "block_size": 64}
    assert engine.opinions(target, {"metadata.any": case}) == {"metadata.any": None}


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["vllm/candidate-rows", "vllm/candidate-builder"])
def test_vllms_candidate_rows_keep_an_earlier_steps_lengths_for_padding(release, target):
    engine = release("vllm-0.35.0")
    results = engine.verdicts("cuda", f"--dsv4-target={target}")
    assert results[target, "metadata.reused-buffers"]["outcome"] == "violation"
    assert engine.unconfirmed(results) == []
