"""The suite's router and launch verdicts on released engines."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

NAIVE_SOFTPLUS, REPEATS_AN_EXPERT = "low-logits", "non-finite-bias"
SHARED_WEIGHT = "shared-weight"  # found as the sum of the routed scores


def confirmed_violations(engine, device, target, *arguments):
    results = engine.verdicts(device, f"--dsv4-target={target}", *arguments)
    found = [c.partition(".")[2] for (_, c), r in results.items() if r["outcome"] == "violation"]
    assert engine.unconfirmed(results) == []
    return set(found), {clause: result for (_, clause), result in results.items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sglang-0.5.19", {NAIVE_SOFTPLUS, REPEATS_AN_EXPERT, SHARED_WEIGHT}),
        ("sglang-0.5.20", {REPEATS_AN_EXPERT, SHARED_WEIGHT}),
        ("sglang-1.0.1", set()),
        ("vllm-0.35.0", {NAIVE_SOFTPLUS, REPEATS_AN_EXPERT}),
        ("vllm-0.36.0", {NAIVE_SOFTPLUS, REPEATS_AN_EXPERT}),
    ],
)
def test_triton_router_in_the_interpreter(release, name, expected):
    engine = release(name)
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    target = f"{name.partition('-')[0]}/router-triton"
    found, results = confirmed_violations(engine, "cpu", target, "--dsv4-profile=smoke")
    assert expected - {REPEATS_AN_EXPERT} <= found <= expected  # so few cases may miss that one
    assert results["launch.one-decision"]["outcome"] == "pass"
    for clause in ("router.packed", "launch.sm103-exemption"):
        assert results[clause]["outcome"] == ("pass" if name == "sglang-1.0.1" else "not-run")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_as_sm103_sglang_has_pdl_off_at_8_rows_and_on_at_9(release, device):
    seen = release("sglang-1.0.1").script("observe_sglang_launch.py", device)
    assert seen == {"8": [[False, False, False]], "9": [[True, True, True]]}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "target", "naive"),
    [
        ("sglang-1.0.1", "sglang/router-warp", False),
        ("sglang-1.0.1", "sglang/router-hash", False),
        ("sglang-1.0.1", "sglang/router-triton", False),
        ("sglang-1.0.1", "sglang/router-triton-log1p", False),
        ("vllm-0.35.0", "vllm/router-cuda", True),
        ("vllm-0.35.0", "vllm/router-triton", True),
    ],
)
def test_router_on_a_gpu(release, name, target, naive):
    found, results = confirmed_violations(release(name), "cuda", target)
    assert (NAIVE_SOFTPLUS in found) == naive
    assert results["router.pdl-wait"]["outcome"] == "pass"
    assert ("hash-low-logits" in found) == (target == "vllm/router-cuda")
    assert ("wild-token-ids" in found) == (target in ("vllm/router-cuda", "sglang/router-hash"))
    assert not found & {"mixed-indices", "shared-experts", "shared-padding", "shared-replay"}


@pytest.mark.gpu
@pytest.mark.parametrize(("version", "outcome"), [("0.5.19", "violation"), ("0.5.20", "pass")])
def test_sglang_once_read_its_bias_before_the_wait(release, version, outcome):
    target = "sglang/router-triton"
    results = release(f"sglang-{version}").verdicts("cuda", f"--dsv4-target={target}", "-k", "pdl")
    assert results[target, "router.pdl-wait"]["outcome"] == "pass"
    assert results[target, "router.pdl-bias"]["outcome"] == outcome


def test_the_script_for_low_logits_is_short_and_passes_with_a_stable_softplus(release, tmp_path):
    engine, check = release("vllm-0.35.0"), ("vllm/router-triton", "router.low-logits")
    results = engine.verdicts("cpu", f"--dsv4-target={check[0]}", "-k", check[1])
    script = Path(results[check]["script_file"])
    naive = "tl.log(1.0 + tl.exp(logits))"
    stable = "tl.extra.libdevice.log1p(tl.exp(logits))"
    fixed = engine.edited(
        tmp_path, ("vllm/model_executor/layers/fused_moe/router/dsv4_topk.py", naive, stable)
    )

    assert len(script.read_text().splitlines()) < 60
    alone = [sys.executable, Path(__file__).parents[1] / "without_the_package.py", script]
    assert [subprocess.run(alone, env=e.environment).returncode for e in (engine, fixed)] == [1, 0]


def test_sglangs_hash_router_for_rocm_loses_low_logits(release):
    engine = release("sglang-1.0.1")
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    found, results = confirmed_violations(engine, "cpu", "sglang/router-hash-triton")
    assert {NAIVE_SOFTPLUS, "hash-floor", "wild-token-ids"} <= found
    for clause in ("hash", "mixed-indices", "padded-rows", "shared-experts", "shared-padding"):
        assert results[f"router.{clause}"]["outcome"] == "pass"


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("sglang-1.0.1", "sglang/router-vision", {SHARED_WEIGHT}),
        ("vllm-0.35.0", "vllm/router-shared", {NAIVE_SOFTPLUS}),
    ],
)
def test_a_shared_expert_that_torch_appends(release, name, target, expected):
    engine = release(name)
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    chosen = ("-k", "router.shared- or router.low-logits", "--dsv4-profile=smoke")
    found, results = confirmed_violations(engine, "cpu", target, *chosen)
    assert found == expected
    assert results["router.shared-experts"]["outcome"] == "pass"
