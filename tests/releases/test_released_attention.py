"""The suite's attention verdicts on released engines."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from generating import staged

from pytest_dsv4.contracts.attention.cases import AttentionCase, Row

pytestmark = pytest.mark.release

PORTABLE = [
    ("sglang-1.0.1", "sglang/attention-torch", {"wild-entries"}),
    ("sglang-1.0.1", "sglang/attention-triton", {"no-tokens"}),
    ("vllm-0.35.0", "vllm/attention-triton", {"huge-offsets"}),
    ("vllm-0.35.0", "vllm/rocm-prefill", {"no-tokens"}),
    ("vllm-0.35.0", "vllm/rocm-decode-gfx942", {"no-tokens"}),
]


def confirmed_outcomes(engine, device, target, *arguments):
    results = engine.verdicts(device, f"--dsv4-target={target}", *arguments)
    assert engine.unconfirmed(results) == []
    return {clause.partition(".")[2]: result["outcome"] for (_, clause), result in results.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "target", "expected"), PORTABLE)
def test_triton_and_torch(release, name, target, expected, device):
    engine, quick = release(name), ["--dsv4-profile=smoke"]
    if device == "cpu":  # one kernel has a program for each head, which the interpreter pays for
        engine.environment["CUDA_VISIBLE_DEVICES"] = ""
        quick += ["-k", "not (many-tokens or padded-heads or nan-heads or long-rows or huge)"]
        expected = expected - {"huge-offsets"}
    outcomes = confirmed_outcomes(engine, device, target, *quick)
    assert {clause for clause, outcome in outcomes.items() if outcome == "violation"} == expected
    assert outcomes["every-key"] == "pass"


@pytest.mark.parametrize(
    ("name", "target", "wraps"),
    [
        ("vllm-0.28.0", "vllm/rocm-prefill", True),
        ("vllm-0.35.0", "vllm/rocm-prefill", False),
        ("vllm-0.35.0", "vllm/attention-triton", True),
    ],
)
def test_an_offset_wraps_from_slot_4194304(release, name, target, wraps):
    engine, check = release(name), "attention.huge-offsets"
    command = [sys.executable, Path(__file__).with_name("read_far_slot.py"), target]
    ends = [
        subprocess.run([*command, str(slot)], env=engine.environment, check=False).returncode
        for slot in (2**22 - 1, 2**22)
    ]
    assert ends == [0, -signal.SIGSEGV if wraps else 0]
    results = engine.verdicts("cpu", f"dsv4/test_attention.py::{check}[{target}]")
    assert results[target, check]["outcome"] == ("violation" if wraps else "pass")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(
            ("vllm-0.35.0", f"vllm/{t}")
            for t in ("flashmla-prefill", "flashmla-decode", "hopper-decode")
        ),
        *(("sglang-1.0.1", f"sglang/flashmla-{t}") for t in ("prefill", "decode")),
    ],
)
def test_compiled(release, name, target):
    outcomes = confirmed_outcomes(release(name), "cuda", target)
    assert outcomes["head-counts"] == outcomes["padded-heads"] == "pass"
    assert outcomes["second-cache"] == ("not-run" if "prefill" in target else "pass")


@pytest.mark.parametrize("format", ["v4.1-split", "v4.1-whole", "v4.1-fp4-split", "v4.1-fp4-whole"])
@pytest.mark.parametrize("cache", ["spikes", "dense"])
def test_sglangs_own_reader_finds_our_values_in_v41_records(release, format, cache):
    folder = release("sglang-1.0.1").folder / "sglang/test/kernels/deepseek_v4"
    with mock.patch.dict(
        sys.modules, {"sglang.kernels.ops.quantization.fp4_fake_quant": mock.Mock()}
    ):
        reader = runpy.run_path(folder / "dsv41_kv_quant_reference.py")
    sizes = (256, 32) if "fp4" in format else (512, 16)
    paged = {"page_size": 32, "page_stride": 32 * sum(sizes), "format": format, "junk": "none"}
    inputs = staged(
        "attention", AttentionCase(1, 8, 128, 256, ((Row(9, 128),),), cache=cache, **paged)
    )
    pages = inputs["paged_kv"].flatten(1)
    if "whole" in format:
        pages = reader["deinterleave_pages"](pages, 32, *sizes)
    decoded = reader["dequantize_k_cache_v41" + "_fp4" * ("fp4" in format)](pages, 32)
    assert decoded.flatten(0, 1).equal(inputs["clean_kv"])
