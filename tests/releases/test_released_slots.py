"""The suite's verdicts on released engines' lists of slots."""

import ast

import pytest

pytestmark = pytest.mark.release

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CACHE_UTILS = "vllm/models/deepseek_v41/common/ops/cache_utils.py"
SWA = "vllm/v1/attention/backends/mla/sparse_swa.py"
SGLANG = "sglang/kernels/ops/attention/dsv4"


def results_of(engine, device, target, clauses):
    if device == "cpu":
        engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    return engine.verdicts(device, *(f"dsv4/test_slots.py::slots.{c}[{target}]" for c in clauses))


def violated(results):
    return {c.partition(".")[2] for (_, c), r in results.items() if r["outcome"] == "violation"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "target", "passing", "failing"),
    [
        ("vllm-0.35.0", "vllm/global-topk", "padding-tokens", "holes stale-requests"),
        ("vllm-0.35.0", "vllm/ragged-topk", "holes stale-requests", "past-the-table no-tokens"),
        ("vllm-0.35.0", "vllm/combine", "one-list", "holes"),
        ("vllm-0.35.0", "vllm/combine-v41", "holes window-starts", ""),
        ("vllm-0.35.0", "vllm/window-builder-v41", "window draft-block graph-replay", ""),
        ("sglang-1.0.1", "sglang/combine", "holes padding-tokens", "past-the-table"),
        ("sglang-1.0.1", "sglang/window-backend", "window window-starts", ""),
    ],
)
def test_verdicts(release, name, target, passing, failing, device):
    engine = release(name)
    results = results_of(engine, device, target, f"{passing} {failing}".split())
    assert violated(results) == {*failing.split()}
    assert {results[target, f"slots.{clause}"]["outcome"] for clause in passing.split()} == {"pass"}
    assert engine.unconfirmed(results) == []


def test_an_earlier_vllm(release):
    results = results_of(release("vllm-0.28.0"), "cpu", "vllm/window-builder", ["window"])
    assert [result["outcome"] for result in results.values()] == ["pass"]


@pytest.mark.parametrize(
    ("name", "target", "clause", "edit"),
    [
        (
            *("vllm-0.35.0", "vllm/combine-v41", "holes"),
            (CACHE_UTILS, "(topk_indices >= 0) & (topk_indices < N)", "topk_indices < N"),
        ),
        (
            *("vllm-0.35.0", "vllm/combine", "window"),
            (SWA, "tl.minimum(visible_prefix, window_size - 1)", "tl.minimum(visible_prefix, 126)"),
        ),
        (
            *("vllm-0.35.0", "vllm/window-between-drafts", "window"),
            (SWA, "torch.ge(metadata.slot_mapping, 0, out=metadata.is_valid_token)", "pass"),
        ),
        (
            *("sglang-1.0.1", "sglang/combine", "holes"),
            (f"{SGLANG}/sparse_prefill_kernels.py", "topk_vals >= 0", "topk_vals >= -1"),
        ),
        (
            *("sglang-1.0.1", "sglang/window", "window"),
            (f"{SGLANG}/attn_metadata_kernels.py", "(off >= floor)", "(off > floor)"),
        ),
    ],
)
def test_the_glue_hides_no_fault_of_the_engine(release, name, target, clause, edit, tmp_path):
    edited = release(name).edited(tmp_path, edit)
    assert violated(results_of(edited, "cpu", target, [clause])) == {clause}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("deepseek_v4/nvidia/flashmla.py", "DeepseekSparseSWAFlashMLAMetadataBuilder"),
        ("deepseek_v4/nvidia/flashinfer_sparse.py", "DeepseekSparseSWAFlashInferMetadataBuilder"),
        ("deepseek_v41/nvidia/flashmla.py", "DeepseekSparseSWAFlashMLAMetadataBuilder"),
        ("deepseek_v41/nvidia/specialized_decode/hopper/attention.py", "HopperSWAMetadataBuilder"),
    ],
)
def test_the_builders_that_go_by_their_base_class_leave_the_lists_to_it(release, file, name):
    module = ast.parse((release("vllm-0.35.0").folder / "vllm/models" / file).read_text())
    (builder,) = (node for node in module.body if getattr(node, "name", None) == name)
    methods = {node.name for node in builder.body if isinstance(node, ast.FunctionDef)}
    assert methods <= {"get_varlen_cudagraph_max_query_len", "build_tile_scheduler"}
