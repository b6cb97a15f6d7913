"""A second opinion on vLLM's metadata builder, which uses nothing of the suite.

Prints, as JSON, what the builder gives for a few batches on a simulated SM90 and SM100.
"""

import json
import os
from types import SimpleNamespace as Namespace

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch
from vllm.utils import deep_gemm
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.kv_cache_interface import MLAAttentionSpec


def build(sm, adaptive, next_n, lengths, queries, tokens):
    indexer.current_platform = deep_gemm.current_platform = Namespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=lambda family: family == sm,
    )
    indexer.has_deep_gemm = lambda: True
    indexer.num_compute_units = indexer.get_num_sms = lambda *args: 4
    indexer.get_paged_mqa_logits_metadata = lambda *args, **kwargs: torch.zeros(5, 2)
    drafts = Namespace(num_speculative_tokens=next_n - 1, enable_adaptive_verification=adaptive)
    config = Namespace(
        **vars(drafts),
        speculative_config=drafts,
        scheduler_config=Namespace(max_num_seqs=len(lengths), max_num_batched_tokens=64),
        model_config=Namespace(max_model_len=64, hf_text_config=None),
        compilation_config=Namespace(static_forward_context={}),
        parallel_config=Namespace(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            cp_kv_cache_interleave_size=1,
        ),
        attention_config=Namespace(
            use_fp4_indexer_cache=False,
            resolve_indexer_kv_dtype=str,
            sparse_mla_prefill_workspace_factor=1,
        ),
    )
    spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=132, dtype=torch.uint8)
    builder = indexer.DeepseekV32IndexerMetadataBuilder(
        spec, ["layer"], config, torch.device("cpu"), block_table_width=1
    )
    starts = torch.tensor([0, *queries]).cumsum(0).int()
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(lengths).int(),
        num_reqs=len(lengths),
        num_actual_tokens=tokens,
        max_query_len=next_n,
        max_seq_len=max(lengths),
        block_table_tensor=torch.ones(len(lengths), 1).int(),
        slot_mapping=torch.zeros(tokens).long(),
    )
    try:
        return builder.build(0, common).decode.seq_lens.flatten().tolist()
    except AssertionError:
        return "AssertionError"


if __name__ == "__main__":
    found = {}
    for path, sm, adaptive in (("flattened", 90, True), ("sm100", 100, True)):
        # One token of padding keeps it off the uniform kernel.
        found[f"{path} short-lengths"] = build(sm, adaptive, 3, [5, 0], [2, 3], 6)
        found[f"{path} oversized-buckets"] = build(sm, adaptive, 3, [5, 6], [3, 3], 8)
    print(json.dumps(found))
