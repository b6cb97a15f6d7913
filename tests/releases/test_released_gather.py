"""The suite's verdicts on released engines' gathers."""

import pytest

pytestmark = pytest.mark.release

# Each of these takes a table's width for its stride.
VLLM = {"strides"}
# In the interpreter as on a GPU, exp2 flushes 2^-127.
TRITON = {"subnormals"}
PORTABLE = [
    ("vllm-0.35.0", "vllm/gather-triton", VLLM | TRITON | {"huge-workspace", "unsigned-offsets"}),
    ("vllm-0.35.0", "vllm/gather-v41-triton", VLLM | TRITON),
    ("vllm-0.35.0", "vllm/gather-v41-rocm", VLLM | TRITON),
    ("vllm-0.35.0", "vllm/gather-v41-fp4", VLLM),
    ("vllm-0.35.0", "vllm/gather-indexer-gfx942", set()),
    ("vllm-0.35.0", "vllm/gather-indexer-gfx950", set()),
    ("vllm-0.35.0", "vllm/gather-indexer-tiled", set()),
    ("sglang-1.0.1", "sglang/gather", TRITON),
    ("sglang-1.0.1", "sglang/gather-split-pages", set()),
    ("sglang-1.0.1", "sglang/gather-indexer", {"strides"}),
    ("sglang-1.0.1", "sglang/gather-fp4", set()),
    ("sglang-1.0.1", "sglang/gather-fp4-dequant", set()),
]


def violated(results):
    broken = (clause for (_, clause), result in results.items() if result["outcome"] == "violation")
    return {clause.partition(".")[2] for clause in broken}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "target", "expected"), PORTABLE)
def test_triton_and_torch(release, name, target, expected, device):
    engine = release(name)
    if device == "cpu":
        engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    results = engine.verdicts(device, f"--dsv4-target={target}", "--dsv4-profile=smoke")
    assert violated(results) == expected
    assert results[target, "gather.codes"]["outcome"] == "pass"
    if device == "cpu":  # only a GPU can give a second opinion on it
        del results[target, "gather.subnormals"]
    assert engine.unconfirmed(results) == []


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["gather-cutedsl", "gather-v41-cutedsl", "gather-indexer"])
def test_compiled(release, target):
    engine = release("vllm-0.35.0")
    results = engine.verdicts("cuda", f"--dsv4-target=vllm/{target}")
    assert violated(results) <= {"subnormals", "strides", "no-requests"}
    assert results[f"vllm/{target}", "gather.codes"]["outcome"] == "pass"
    assert engine.unconfirmed(results) == []


def test_an_earlier_release_has_v4s_gather_and_no_error(release):
    results = release("vllm-0.28.0").verdicts(
        "cpu",
        *(f"--dsv4-target=vllm/gather-{name}" for name in ("triton", "v41-fp4", "indexer-gfx942")),
        *("--dsv4-profile=smoke", "-k", "gather.codes"),
    )
    assert {target: result["outcome"] for (target, _), result in results.items()} == {
        "vllm/gather-triton": "pass",
        "vllm/gather-v41-fp4": "not-run",
        "vllm/gather-indexer-gfx942": "not-run",
    }


@pytest.mark.parametrize(
    ("file", "old", "new", "target", "clause"),
    [
        (
            "vllm/models/deepseek_v41/common/ops/cache_utils.py",
            "page = k_cache_ptr + physical_block_idx.to(tl.int64) *",
            "page = k_cache_ptr + physical_block_idx *",
            "vllm/gather-v41-fp4",
            "gather.huge-offsets",
        ),
        (
            "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py",
            "    valid_token = valid_batch & (tid >= batch_start) & (tid < batch_end)",
            "    valid_token = tid >= 0",
            "vllm/gather-indexer-gfx950",
            "gather.writes-only-its-rows",
        ),
        (
            "sglang/kernels/ops/attention/dsv4/dequant_k_cache.py",
            "tmask = token_ids < num_tokens",
            "tmask = token_ids <= num_tokens",
            "sglang/gather",
            "gather.lengths",
        ),
    ],
)
def test_a_fault_in_the_engine_shows_through_the_adapter(
    release, tmp_path, file, old, new, target, clause
):
    name = "vllm-0.35.0" if target.startswith("vllm") else "sglang-1.0.1"
    engine = release(name).edited(tmp_path, (file, old, new))
    results = engine.verdicts("cpu", f"--dsv4-target={target}", "-k", clause)
    assert results[target, clause]["outcome"] == "violation"


def test_what_reaches_the_compiled_copy_of_the_indexers_keys(release):
    (call,) = release("vllm-0.35.0").script("mocked_gather.py", "indexer")
    assert call == {
        "kv_cache": "cache[3, 64, 68]",
        "dst_k": "other[18, 64]",
        "dst_scale": "other[18, 4]",
        "block_table": "block_table[2, 8]",
        "cu_seq_lens": "other[3]",
    }


def test_what_reaches_the_cutedsl_kernel(release):
    v4, v41 = release("vllm-0.35.0").script("mocked_gather.py", "cutedsl")
    assert v4 == {
        "out": "out",
        "k_cache": "cache",
        "seq_lens": "lengths",
        "gather_lens": "gather_lengths",
        "block_table": "block_table",
        "block_size": 64,
        "offset": 4,
    }
    assert v41 == {**v4, "fp8_dim": 512, "group_size": 32}
