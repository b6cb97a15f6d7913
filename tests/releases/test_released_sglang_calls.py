"""The adapters that need SM100 or SM120, through the releases' own Python to a mocked kernel."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

MOCKED = Path(__file__).with_name("mocked_attention.py")
TARGETS = ("flashinfer/sm120-decode", "sglang/sm120-flashinfer", "sglang/swapab")
CLAUSES = ("output", "sink", "lengths", "second-cache", "page-stride", "many-tokens", "result-form")


def test_each_call_reaches_its_kernel_with_every_tensor_in_its_place(release):
    engine, library = release("sglang-1.0.1"), release("flashinfer-0.7.8")
    engine.environment["PYTHONPATH"] += f"{os.pathsep}{library.folder}"
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    chosen = " or ".join(f"attention.{clause}" for clause in CLAUSES)
    results = engine.verdicts(
        "cpu", f"--dsv4-target={MOCKED}", "--dsv4-profile=smoke", "-k", chosen
    )

    assert {target for target, _ in results} == {*TARGETS}
    assert {check for check, result in results.items() if result["outcome"] != "pass"} == {
        ("flashinfer/sm120-decode", "attention.result-form"),  # it writes into `out`
        ("sglang/swapab", "attention.many-tokens"),
    }
