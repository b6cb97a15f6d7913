"""The suite's metadata and gate verdicts on released engines, on a CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

PAIR = ("vllm-0.27.1", "vllm-0.28.0")
SINCE_0_35 = {
    (p, c) for p in ("flattened", "sm100") for c in ("short-lengths", "oversized-buckets")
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
        ("vllm-0.28.0", {("flattened", "short-lengths"), ("sm100", "short-lengths")}),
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

    opinions = engine.script("confirm_metadata.py").items()
    wrong = {tuple(key.split()) for key, got in opinions if got == "AssertionError" or min(got) < 0}
    assert wrong == expected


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


def test_sglang_gives_padding_a_negative_length_in_one_producer(release):
    results = release("sglang-1.0.1").verdicts("cpu", "--dsv4-target=sglang", "-m", "metadata")
    assert {target for target, _ in violated(results)} == {"expand-prefill"}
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
