"""The suite's indexer verdicts on released engines."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.release

MOCKED = Path(__file__).with_name("mocked_indexer.py")
PORTABLE = [
    ("vllm-0.35.0", "vllm/rocm-paged-triton", {"no-tokens"}),
    ("vllm-0.35.0", "vllm/rocm-paged-tiled", {"full-rows", "negative-lengths"}),
    ("vllm-0.35.0", "vllm/rocm-flat-torch", set()),
    ("sglang-1.0.1", "sglang/indexer-torch", {"table-tail"}),
    ("sglang-1.0.1", "sglang/fp4-paged", set()),
    ("sglang-1.0.1", "sglang/head-scores", set()),
]


def violated(engine, device, target, *arguments):
    """The clauses, each of which a script that knows nothing of the suite has confirmed."""
    results = engine.verdicts(device, f"--dsv4-target={target}", *arguments)
    assert engine.unconfirmed(results) == []
    assert results[target, "indexer.scores"]["outcome"] == "pass"
    failed = (clause for (_, clause), r in results.items() if r["outcome"] == "violation")
    return {clause.partition(".")[2] for clause in failed}


@pytest.mark.parametrize(("name", "target", "expected"), PORTABLE)
def test_triton_and_torch(release, name, target, expected):
    engine = release(name)
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert violated(engine, "cpu", target, "-k", "not (much-work or crowded or long)") == expected


@pytest.mark.parametrize(("name", "targets"), [("vllm-0.35.0", 2), ("sglang-1.0.1", 3)])
def test_each_call_reaches_deep_gemm_with_every_tensor_in_its_place(release, name, targets):
    engine = release(name)
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    chosen = "indexer.scores or drafts or precision or graph-replay or page-stride"
    results = engine.verdicts("cpu", f"--dsv4-target={MOCKED}", "-k", chosen)
    assert len({target for (target, _), r in results.items() if r["outcome"] == "pass"}) == targets
    assert {result["outcome"] for result in results.values()} <= {"pass", "not-run"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("vllm/deepgemm-paged", {"crowded-empty-rows"}),
        ("vllm/deepgemm-flat", set()),
        ("vllm/hopper-candidates", set()),
        ("vllm/candidate-logits", set()),
    ],
)
def test_compiled(release, target, expected):
    assert violated(release("vllm-0.35.0"), "cuda", target, "-m", "required") == expected


@pytest.mark.gpu
def test_deep_gemm_scores_a_row_with_the_query_of_the_empty_row_before_it(release):
    found = release("vllm-0.35.0").script("empty_row_in_deep_gemm.py")
    wrong, by_the_empty_rows_query = found.pop("every other row empty")
    assert wrong == by_the_empty_rows_query > 0
    assert all(counts == [0, 0] for counts in found.values())


ROCM = "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py"
DEEP_GEMM = "vllm/third_party/deep_gemm/include/deep_gemm/impls/sm90_fp8_{}mqa_logits.cuh"
NO_RELU = "fmaxf(shifted_accum[j], 0)", "shifted_accum[j]"


def on_a_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("device", "target", "edit"),
    [
        ("cpu", "vllm/rocm-paged-triton", (ROCM, "s = tl.maximum(s, 0.0)", "s = s + 0.0")),
        ("cpu", "vllm/rocm-flat-torch", (ROCM, "(score.relu() *", "(score *")),
        (
            "cpu",
            "sglang/indexer-torch",
            ("sglang/srt/layers/attention/dsv4/indexer.py", "F.relu(scores)", "scores"),
        ),
        on_a_gpu("vllm/deepgemm-paged", (DEEP_GEMM.format("paged_"), *NO_RELU)),
        on_a_gpu("vllm/deepgemm-flat", (DEEP_GEMM.format(""), *NO_RELU)),
    ],
)
def test_a_relu_that_is_taken_out_shows_through_the_adapter(
    release, tmp_path, device, target, edit
):
    engine = release("vllm-0.35.0" if target.startswith("vllm") else "sglang-1.0.1")
    faulty = engine.edited(tmp_path, edit)
    # vLLM would prefer a DeepGEMM that is installed beside it, which is not the edited one.
    (tmp_path / "edited/deep_gemm.py").write_text("raise ImportError")
    faulty.environment["DG_JIT_CACHE_DIR"] = str(tmp_path / "compiled")
    chosen = (f"--dsv4-target={target}", "-k", "indexer.scores", "--dsv4-shrink-time=0")
    assert faulty.verdicts(device, *chosen)[target, "indexer.scores"]["kind"] == "wrong"
