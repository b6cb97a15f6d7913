"""Calls an engine's metadata code on given batches, and judges it, with nothing of the suite."""

import importlib
import os
import sys
from types import SimpleNamespace as Namespace

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

INDEXER = "vllm.v1.attention.backends.mla.indexer"
V41 = "vllm.models.deepseek_v41.nvidia"
CANDIDATES = f"{V41}.ops.candidate_indexer"
BASE = (INDEXER, "DeepseekV32IndexerMetadataBuilder")
# The builder, its architecture, and whether verification is adaptive.
BUILDERS = {
    "native": (*BASE, 90, False),
    "flattened": (*BASE, 90, True),
    "sm100": (*BASE, 100, True),
    "prefill-chunks": (*BASE, 90, False),
    "hopper-builder": (
        f"{V41}.specialized_decode.hopper.indexer_metadata",
        *("HopperIndexerMetadataBuilder", 90, False),
    ),
    "candidate-builder": (CANDIDATES, "CandidateIndexerMetadataBuilder", 90, False),
    "sm100-sparse": (
        "vllm.v1.attention.backends.mla.sparse_indexer",
        *("DeepseekV41SparseIndexerMetadataBuilder", 100, False),
    ),
}


def whole(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def starts_of(queries):
    return whole([0, *queries]).cumsum(0).int()


def pretend(sm, *modules):
    family = Namespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=lambda family: family == sm,
        get_device_capability=lambda: Namespace(major=sm // 10),
    )
    for module in modules:
        module.current_platform = family
        module.has_deep_gemm = module.has_deep_gemm_sparse_mqa = lambda: True
        module.has_deep_select = module.check_deep_select_layout = lambda *args: True
        module.num_compute_units = module.get_num_sms = lambda *args: 4
        module.get_paged_mqa_logits_metadata = lambda *args, **kwargs: torch.zeros(5, 2)
        workspaces = Namespace(get_persistent_resource=lambda key, allocate: allocate())
        module.current_workspace_manager = lambda workspaces=workspaces: workspaces


def vllm_config(case, adaptive, longest):
    drafts = Namespace(num_speculative_tokens=case["next_n"] - 1)
    drafts.enable_adaptive_verification = adaptive
    model = Namespace(index_topk=512, index_n_heads=32, index_head_dim=128)
    model.candidate_topk_blocks, model.candidate_block_size = 2048, 8
    return Namespace(
        **vars(drafts),
        speculative_config=drafts if case["next_n"] > 1 else None,
        scheduler_config=Namespace(
            max_num_seqs=case["max_requests"], max_num_batched_tokens=case["max_tokens"]
        ),
        model_config=Namespace(max_model_len=longest, hf_config=model, hf_text_config=model),
        compilation_config=Namespace(static_forward_context={}, cudagraph_mode=None),
        kernel_config=Namespace(enable_jit_warmup=False, sparse_indexer_topk_backend="auto"),
        parallel_config=Namespace(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            cp_kv_cache_interleave_size=1,
            tensor_parallel_size=1,
            use_ubatching=False,
        ),
        attention_config=Namespace(
            use_fp4_indexer_cache=False,
            resolve_indexer_kv_dtype=str,
            sparse_mla_prefill_workspace_factor=5,
        ),
    )


def vllm_builder(name, case):
    home, builder, sm, adaptive = BUILDERS[name]
    module = importlib.import_module(home)
    pretend(sm, module, sys.modules[INDEXER], importlib.import_module("vllm.utils.deep_gemm"))
    size, width = case["block_size"], case["table_width"] or 4096
    spec = importlib.import_module("vllm.v1.kv_cache_interface").MLAAttentionSpec
    ratio = "tokens_per_state" if "tokens_per_state" in dir(spec) else "compress_ratio"
    compression = {ratio: case["compress_ratio"]}
    cache = spec(block_size=size, num_kv_heads=1, head_size=132, dtype=torch.uint8, **compression)
    config, device = vllm_config(case, adaptive, size * width), torch.device(DEVICE)
    builder = getattr(module, builder)(cache, ["layer"], config, device, block_table_width=width)

    def lengths_of(batch):
        lengths, starts = whole(batch["lengths"]), starts_of(batch["queries"])
        common = sys.modules["vllm.v1.attention.backend"].CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts.cpu(),
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths.cpu(),
            num_reqs=len(lengths),
            num_actual_tokens=batch["num_tokens"],
            max_query_len=batch["max_query_len"],
            max_seq_len=max(batch["lengths"], default=0),
            block_table_tensor=lengths.new_ones(len(lengths), width),
            slot_mapping=lengths.new_zeros(batch["num_tokens"]).long(),
        )
        built = builder.build(0, common)
        if not batch["num_tokens"]:
            return lengths[:0]
        return built.candidate.row_lens if name == "candidate-builder" else built.decode.seq_lens

    return lengths_of


def vllm_candidate_rows(case):
    rows, fill = whole([[0] * case["max_tokens"]] * 2), importlib.import_module(CANDIDATES)

    def lengths_of(batch):
        lengths, requests = rows[:, : batch["num_tokens"]]
        given = starts_of(batch["queries"]), whole(batch["lengths"])
        fill._candidate_rows(*given, lengths, requests, case["compress_ratio"])
        return lengths

    return lengths_of


def sglang_expansion(name, batch):
    lengths, queries = whole(batch["lengths"]), whole(batch["queries"])
    if name == "expand-uniform":
        module = importlib.import_module("sglang.srt.layers.attention.deepseek_v4_backend")
        state = Namespace(cuda_int32_kwargs={"device": DEVICE, "dtype": torch.int32})
        return module.DeepseekV4AttnBackend.expand_extend_with_same_length(
            state, bs=len(lengths), qo_len=batch["max_query_len"], seq_lens=lengths,
            req_pool_indices=lengths,
        )[0]  # fmt: skip
    module = importlib.import_module("sglang.kernels.ops.attention.dsv4.attn_metadata_kernels")
    return module.ExpandPrefillCausally.triton(
        req_pool_indices=lengths, seq_lens=lengths, extend_seq_lens=queries,
        extend_start_loc=None, seq_lens_cpu=None, extend_seq_lens_cpu=None,
        num_tokens=sum(batch["queries"]), padded_num_tokens=batch["num_tokens"],
    ).seq_lens_casual  # fmt: skip


def producer(target, case):
    engine, name = target.split("/")
    if engine == "sglang":
        return lambda batch: sglang_expansion(name, batch)
    return vllm_candidate_rows(case) if name == "candidate-rows" else vllm_builder(name, case)


def first_fault(target, case):
    """Only what no engine could mean: a length below 0, or above 1 for a token of no request."""
    lengths_of = producer(target, case)
    # A graph is captured on a batch in which every request is live.
    first = case["steps"][0]
    full = {**first, "lengths": [9] * len(first["lengths"])}
    full["queries"] = [first["max_query_len"]] * len(first["lengths"])
    captured = [full] * (sum(full["queries"]) == first["num_tokens"])
    for batch in (*captured, *case["steps"]):
        try:
            got = lengths_of(batch).flatten().tolist()
        except (AssertionError, IndexError) as problem:
            return f"it raises {type(problem).__name__}"
        if min(got, default=0) < 0 or max(got[sum(batch["queries"]) :], default=0) > 1:
            return f"lengths {batch['lengths']} give {got}"[:200]
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
