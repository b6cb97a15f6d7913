"""The stubs against FlashInfer's releases, and the engines' probes against the stubs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

STUBS = Path(__file__).parents[2] / "stubs"
REAL = {"module-absent", "early-pair-table", "pair-table", "contains-envelope", "iterable-envelope"}


@pytest.mark.parametrize(
    ("name", "stub"),
    [
        ("flashinfer-0.6.12", "module_absent"),
        ("flashinfer-0.6.16.post3", "early_pair_table"),
        ("flashinfer-0.6.18", "pair_table"),
        ("flashinfer-0.7.0", "contains_envelope"),
        ("flashinfer-0.7.1", "iterable_envelope"),
        ("flashinfer-newest", "iterable_envelope"),
    ],
)
def test_a_release_behaves_as_its_stub(release, name, stub):
    results = release(name).verdicts("cpu", "--dsv4-target=flashinfer", "-m", "dispatch")
    drift = results["flashinfer/sm120-table", "dispatch.drift"]
    assert drift["detail"].endswith(f"behaves as the stub {stub}")
    assert results["flashinfer/sm120-table", "dispatch.installed"]["outcome"] == "pass"


def outcomes(engine, target, *selection):
    results = engine.verdicts("cpu", f"--dsv4-target={target}", "--dsv4-shrink-time=0", *selection)
    by_shape = {clause.partition(".")[2]: result for (_, clause), result in results.items()}
    violated = {shape: r["detail"] for shape, r in by_shape.items() if r["outcome"] == "violation"}
    assert all(by_shape[shape]["outcome"] == "pass" for shape in REAL - violated.keys())
    return violated


def assert_raises_without_the_suite(engine, violated, call):
    for shape, detail in violated.items():
        path = f"{STUBS / shape.replace('-', '_')}{os.pathsep}{engine.environment['PYTHONPATH']}"
        environment = {**engine.environment, "PYTHONPATH": path, "VLLM_HAS_FLASHINFER_CUBIN": "1"}
        run = subprocess.run(
            [sys.executable, "-c", call], env=environment, capture_output=True, text=True
        )
        assert detail.startswith(run.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "selection", "broken"),
    [
        ("sglang-0.5.20", ["-m", "required"], set()),  # it is slow to import, once for each clause
        (
            "sglang-1.0.1",
            [],
            {"import-raises", "no-max-heads", "predicate-raises", "table-of-triples"},
        ),
    ],
)
def test_sglang_iterates_the_envelope(release, name, selection, broken):
    engine = release(name)
    violated = outcomes(engine, "sglang/sm120-probe", *selection)
    assert violated.keys() == {"contains-envelope", *broken}
    assert violated["contains-envelope"].startswith("TypeError")
    call = "import sglang.kernels.ops.attention.flash_mla_sm120 as m\n"
    call += "m.flashinfer_dsv4_decode_supports_num_heads(8, 1)"
    assert_raises_without_the_suite(engine, violated, call)


@pytest.mark.parametrize("name", ["vllm-0.35.0", "vllm-0.36.0"])
def test_vllm_reads_every_real_shape(release, name):
    engine = release(name)
    violated = outcomes(engine, "vllm/sm120-probe")
    assert violated.keys() == {"import-raises", "predicate-raises"}
    call = "import vllm.utils.flashinfer as m; m.has_flashinfer_sparse_mla_sm120_config(8, 512)"
    assert_raises_without_the_suite(engine, violated, call)
