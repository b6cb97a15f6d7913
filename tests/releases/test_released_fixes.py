"""Each fix, taken back out of a copy of the newest release, turns the run red.

Where an edit can, it also removes the name by which the fix could be recognised.
"""

from typing import NamedTuple

import pytest

pytestmark = pytest.mark.release

VLLM, SGLANG = "vllm-0.36.0", "sglang-1.0.1"
INDEXER = "vllm/v1/attention/backends/mla/indexer.py"
GATE = "vllm/v1/worker/gpu/spec_decode/adaptive_verification.py"
GRAPHS = "vllm/v1/worker/gpu/attn_utils.py"
ROUTER = "sglang/kernels/ops/moe/moe_fused_gate.py"
PROBE = "sglang/kernels/ops/attention/flash_mla_sm120.py"


class Fix(NamedTuple):
    release: str
    target: str
    clause: str
    edits: list[tuple[str, str, str]]
    """A file, and what becomes what in it."""
    outcome: str = "violation"


FIXES = {
    "the length clamp": Fix(
        VLLM, "native", "metadata.padding-requests", [(INDEXER, " ).clamp_(min=0)", " )")]
    ),
    "the uniform path's clamp": Fix(
        VLLM,
        "uniform",
        "metadata.short-lengths",
        [
            (
                INDEXER,
                "tl.maximum(seq_len - max_decode_len + local_idx + 1, 0)",
                "(seq_len - max_decode_len + local_idx + 1)",
            )
        ],
    ),
    "the path for SM100": Fix(
        VLLM,
        "sm100",
        "metadata.varlen-graphs",
        [
            (INDEXER, "supports_varlen ", "renamed "),
            (INDEXER, "self.supports_varlen", "self.renamed"),
        ],
        "error",
    ),
    "the gate's check of lengths": Fix(
        VLLM, "gate", "gate.device-lengths", [(GATE, "if backend is not None:", "if False:")]
    ),
    "the gate's check of graphs": Fix(
        VLLM, "gate", "gate.graph-support", [(GATE, "if unsupported is not None:", "if False:")]
    ),
    "the gate's check of a bound": Fix(
        VLLM, "gate", "gate.graph-support", [(GRAPHS, " or bound < max_query_len", "")]
    ),
    "bounded graphs": Fix(
        VLLM,
        "gate",
        "gate.bounded-graphs",
        [
            ("vllm/v1/attention/backend.py", "get_varlen_cudagraph_max_query_len", "gone"),
            (GRAPHS, "bound is None or bound < max_query_len", "True"),
        ],
    ),
    "the gate's switch": Fix(
        VLLM,
        "gate",
        "gate.disabled",
        [
            ("vllm/config/speculative.py", "enable_adaptive_verification", "gone"),
            (GATE, "if not enable_adaptive_verification:", "if False:"),
        ],
    ),
    "vLLM's padded rows": Fix(
        VLLM,
        "router-triton",
        "router.padded-rows",
        [("vllm/model_executor/layers/fused_moe/router/dsv4_topk.py", "is_padding", "gone")],
        "error",
    ),
    "the sink": Fix(
        VLLM,
        "attention-triton",
        "attention.sink",
        [("vllm/v1/attention/ops/xpu_mla_sparse.py", "attn_sink", "gone")],
        "error",
    ),
    "the torch backend": Fix(
        VLLM,
        "torch",
        "topk.exact-set",
        [
            ("vllm/config/kernel.py", "sparse_indexer_topk_backend", "gone"),
            ("vllm/model_executor/layers/indexer_topk.py", 'backend == "torch"', "False"),
        ],
    ),
    "vLLM's probe": Fix(
        VLLM,
        "sm120-probe",
        "dispatch.pair-table",
        [("vllm/utils/flashinfer.py", "_sm120_config", "_gone")],
        "error",
    ),
    "SGLang's length clamp": Fix(
        SGLANG,
        "seqlens-expand",
        "metadata.padding-requests",
        [("sglang/kernels/ops/attention/pad.py", "tl.maximum(start + offs, 0)", "start + offs")],
    ),
    "the clamp of its drafts": Fix(
        SGLANG,
        "draft-extend",
        "metadata.padding-requests",
        [
            (
                "sglang/kernels/ops/attention/dsa/metadata.py",
                "tl.maximum(expanded_seq, 0)",
                "expanded_seq",
            )
        ],
    ),
    "the SM103 branch": Fix(
        SGLANG,
        "router-triton",
        "launch.sm103-exemption",
        [
            (ROUTER, "SM103", ""),
            (ROUTER, "cuda is not None and cuda.capability != (10, 3)", "True"),
        ],
    ),
    "the bias's stride": Fix(
        SGLANG,
        "router-triton",
        "router.strides",
        [(ROUTER, "offs_n * stride_bias,", "offs_n,"), (ROUTER, "stride_bias", "unused")],
    ),
    "SGLang's padded rows": Fix(
        SGLANG,
        "router-triton",
        "router.padded-rows",
        [(ROUTER, "num_token_non_padded", "gone")],
        "error",
    ),
    "the packed form": Fix(
        SGLANG, "router-triton", "router.packed", [(ROUTER, "packed_out", "gone")], "error"
    ),
    "log1p": Fix(
        SGLANG,
        "router-triton-log1p",
        "router.low-logits",
        [(ROUTER, "sqrtsoftplus_log1p", "gone")],
        "error",
    ),
    "SGLang's probe": Fix(
        SGLANG,
        "sm120-probe",
        "dispatch.pair-table",
        [
            (PROBE, "flashinfer_dsv4_decode_supports_num_heads", "gone"),
            (PROBE, "_DECODE_DSV4_DISPATCH", "GONE"),
        ],
        "error",
    ),
}


@pytest.mark.parametrize("name", FIXES)
def test_without(release, tmp_path, name):
    fix = FIXES[name]
    engine = release(fix.release).edited(tmp_path, *fix.edits)
    target = f"{fix.release.partition('-')[0]}/{fix.target}"
    test = f"dsv4/test_{fix.clause.partition('.')[0]}.py::{fix.clause}[{target}]"
    results = engine.results("cpu", "--dsv4-shrink-time=0", test)
    assert results[target, fix.clause]["outcome"] == fix.outcome
