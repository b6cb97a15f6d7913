"""The suite's attention verdicts on released engines."""

import pytest

pytestmark = pytest.mark.release

FALLBACKS = [
    ("sglang-1.0.1", "sglang/attention-torch", {"wild-entries"}),
    ("sglang-1.0.1", "sglang/attention-triton", {"no-tokens"}),
    ("vllm-0.35.0", "vllm/attention-triton", set()),
]


def confirmed_outcomes(engine, device, target, *arguments):
    results = engine.verdicts(device, f"--dsv4-target={target}", *arguments)
    assert engine.unconfirmed(results) == []
    return {clause.partition(".")[2]: result["outcome"] for (_, clause), result in results.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "target", "expected"), FALLBACKS)
def test_fallback(release, name, target, expected, device):
    engine, quick = release(name), ["--dsv4-profile=smoke"]
    if device == "cpu":  # one kernel has a program for each head, which the interpreter pays for
        engine.environment["CUDA_VISIBLE_DEVICES"] = ""
        quick += ["-k", "not many-tokens and not padded-heads"]
    outcomes = confirmed_outcomes(engine, device, target, *quick)
    assert {clause for clause, outcome in outcomes.items() if outcome == "violation"} == expected
    assert outcomes["every-key"] == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["vllm/flashmla-prefill", "vllm/flashmla-decode"])
def test_flashmla(release, target):
    outcomes = confirmed_outcomes(release("vllm-0.35.0"), "cuda", target)
    assert outcomes["head-counts"] == outcomes["padded-heads"] == "pass"
