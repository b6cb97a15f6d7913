"""The suite's compressor verdicts on released engines."""

import subprocess
import sys
from pathlib import Path

import pytest

from pytest_dsv4.contracts.compress.cases import Chunk, CompressCase, Step
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.core.validation import loosen

pytestmark = pytest.mark.release

VLLM, SGLANG = "vllm-0.35.0", "sglang-1.0.1"
HISTORIES = "compress and (entry or chunked-prefill or decode or rejected-drafts or reused-place)"
FEW = ("--dsv4-profile=smoke", "-k", HISTORIES)


def on_a_cpu(engine):
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    return engine


def outcomes(results):
    return {result["outcome"] for result in results.values()} - {"not-run"}


@pytest.mark.parametrize(
    ("name", "target"), [(VLLM, "vllm/compress-v41"), (SGLANG, "sglang/compress-torch")]
)
def test_both_engines_agree_with_the_oracle_on_v41_and_differ_in_fp4(release, name, target):
    """transformers has no V4.1, so here the engines are the second reading."""
    engine, other = on_a_cpu(release(name)), Path(__file__).with_name("compress_redeclared.py")
    own = engine.verdicts("cpu", f"--dsv4-target={target}", "-k", HISTORIES)
    assert outcomes(own) == {"pass"}
    engine.environment["ENGINE"] = name.partition("-")[0]
    clause = "compress.stored" if name == VLLM else "compress.entry"
    swapped = engine.verdicts("cpu", f"--dsv4-target={other}", "-k", clause)
    assert swapped["other", clause]["symptom"] == "wrong-entry"


@pytest.mark.parametrize("kernel", ["indexer", "rocm", "v41-rocm"])
def test_vllms_triton_compressors_in_the_interpreter(release, kernel):
    results = on_a_cpu(release(VLLM)).verdicts("cpu", f"--dsv4-target=vllm/compress-{kernel}", *FEW)
    assert outcomes(results) == {"pass"}


@pytest.mark.parametrize(
    ("name", "target", "edit"),
    [
        (
            VLLM,
            "vllm/compress-v41",
            (
                "vllm/models/deepseek_v41/common/ops/fused_compress_quant_cache.py",
                "tl.minimum(end - start, STATE_BLOCK)",
                "tl.minimum(end - start, 1)",
            ),
        ),
        (
            SGLANG,
            "sglang/compress-torch",
            (
                "sglang/srt/mem_cache/deepseek_v4_memory_pool.py",
                "return 1 << (num_draft_tokens + 1).bit_length()",
                "return 2",
            ),
        ),
    ],
)
def test_a_state_that_ignores_drafts_is_caught_and_confirmed(release, name, target, edit, tmp_path):
    engine, clause = on_a_cpu(release(name)), "compress.rejected-drafts"
    faulty = engine.edited(tmp_path, edit)
    results = faulty.verdicts(
        "cpu", f"--dsv4-target={target}", "-k", f"{clause} or compress.decode"
    )
    assert results[target, "compress.decode"]["outcome"] == "pass"
    assert results[target, clause]["symptom"] in ("wrong-entry", "not-finite")
    assert faulty.unconfirmed(results) == []
    assert engine.opinions(target, {clause: results[target, clause]["case"]}) == {clause: None}
    script = results[target, clause]["script_file"]
    alone = [sys.executable, Path(__file__).parents[1] / "without_the_package.py", script]
    assert [subprocess.run(alone, env=e.environment).returncode for e in (faulty, engine)] == [1, 0]


def history(ratio, width, pool):
    steps = (
        Step("prefill", (Chunk(1, 2 * ratio + 1), Chunk(0, max(1, ratio - 2)))),
        Step("verify", (Chunk(0, 4, rejected=3),), padding=4),
        Step("decode", (Chunk(1, 1), Chunk(0, 1))),
    )
    return loosen(CompressCase(ratio, width, steps, 2, 4, pool, sink_slot=bool(pool)))


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("name", "kernel", "ratio", "pool"),
    [
        (VLLM, "indexer", 4, Pool("indexer-fp8", 64, 2, 8640)),
        (VLLM, "rocm", 128, Pool("v4", 2, 4, 1728)),
        (VLLM, "v41-rocm", 2, Pool("v4", 64, 2, 37440)),
        on_a_gpu(VLLM, "cutedsl", 4, None),
        on_a_gpu(VLLM, "cutedsl", 128, Pool("v4", 2, 4, 1728)),
        on_a_gpu(SGLANG, "c4", 4, Pool("v4", 64, 2, 37440)),
        on_a_gpu(SGLANG, "c128", 128, Pool("v4", 2, 4, 1728)),
        on_a_gpu(SGLANG, "indexer", 4, Pool("indexer-fp8", 64, 2, 8448)),
        on_a_gpu(SGLANG, "c1", 1, Pool("v4", 256, 2, 149760)),
        on_a_gpu(SGLANG, "c2", 2, Pool("v4", 128, 2, 74880)),
    ],
)
def test_the_second_opinion_passes_right_code(release, name, kernel, ratio, pool):
    target = f"{name.partition('-')[0]}/compress-{kernel}"
    cases = {"compress.history": history(ratio, pool.layout.width if pool else 512, pool)}
    assert release(name).opinions(target, cases) == {"compress.history": None}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "target",
    [
        *(f"vllm/compress-{kernel}" for kernel in ("cutedsl", "indexer", "v41")),
        *(f"sglang/compress-{kernel}" for kernel in ("c4", "c128", "indexer", "c1", "c2")),
    ],
)
def test_the_default_compressors_on_a_gpu(release, target):
    engine = release(VLLM if target.startswith("vllm") else SGLANG)
    results = engine.verdicts("cuda", f"--dsv4-target={target}")
    assert engine.unconfirmed(results) == []
    assert results[target, "compress.rejected-drafts"]["outcome"] == "pass"
