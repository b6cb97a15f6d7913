"""A second opinion on one engine's top-k, which uses nothing of the suite.

    python confirm_topk.py KERNEL HAZARD...

Prints, as JSON, the first input of each hazard on which the kernel is wrong, or null.
"""

import importlib
import importlib.util
import itertools
import json
import math
import sys
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNWRITTEN = -12345


def vllm_operator(name):
    folder = Path(importlib.util.find_spec("vllm").origin).parent
    torch.ops.load_library(folder / "_C_stable_libtorch.abi3.so")
    return getattr(torch.ops._C, name)


def call(kernel, scores, lengths, out, bound):
    (rows, width), k = scores.shape, out.shape[1]
    zeros = torch.zeros_like(lengths)
    # Twice as wide as the scores, so that an index past them shows as itself.
    pages = torch.arange(2 * width + 256, dtype=torch.int32, device=DEVICE).repeat(rows, 1)
    engine, name = kernel.split("/")
    if kernel in ("vllm/persistent", "vllm/cooperative"):
        workspace = torch.zeros(2**20, dtype=torch.uint8, device=DEVICE)
        vllm_operator(f"{name}_topk")(scores, lengths, out, workspace, k, bound)
    elif name == "per-row-decode":
        vllm_operator("top_k_per_row_decode")(scores, 1, lengths, out, rows, *scores.stride(), k)
    elif name == "per-row-prefill":
        vllm_operator("top_k_per_row_prefill")(
            scores, zeros, lengths, out, rows, *scores.stride(), k
        )
    elif kernel == "vllm/torch":
        module = importlib.import_module("vllm.model_executor.layers.indexer_topk")
        module.SparseIndexerTopk("torch").forward(scores, lengths, 1, out, k, bound)
    elif name == "torch-paged":
        module = importlib.import_module("sglang.srt.layers.attention.dsv4.indexer")
        module.topk_transform_pytorch_vectorized(scores, lengths, pages, out, 1)
    elif name == "torch-ragged":
        module = importlib.import_module("sglang.srt.layers.attention.dsa.dsa_topk_backend")
        out.copy_(module.DSATopKBackend.TORCH.topk_func(scores, lengths, k))
    elif engine == "sglang":
        module = importlib.import_module("sglang.kernels.ops.attention.dsv4.topk")
        if name == "v1":
            module.topk_transform_paged(scores, lengths, pages, out, 1)
        elif name == "v2":
            module.topk_transform_paged_v2(
                scores, lengths, None, out, 1, module.plan_topk_v2(lengths)
            )
        else:
            module.topk_transform_ragged_v2(
                scores.clone(), lengths, out_offsets=zeros, out_indices=out
            )
    else:
        module = importlib.import_module("flashinfer")
        strict = {"deterministic": True, "tie_break": 1, "dsa_graph_safe": True}
        if name == "varlen":
            module.top_k_varlen(scores, lengths, k, out_indices=out)
        elif name == "page-table":
            out.copy_(module.top_k_page_table_transform(scores, pages, lengths, k))
        else:
            options = strict if name == "ragged-deterministic" else {}
            out.copy_(module.top_k_ragged_transform(scores, zeros, lengths, k, **options))


def rows_for(hazard, n):
    """Rows of n scores, best first."""
    rank = torch.arange(n, dtype=torch.float32)
    apart = 1000 / (rank + 1)

    def few_then(rest):
        return torch.where(rank < 100, 100 * apart, rest)

    return {
        "close-scores": [1 + (n - rank) * 2**-23, few_then(-1 - rank * 2**-23)],
        "plateaus": [few_then(0.0), few_then(1.0), few_then(0.0 * (rank % 2 - 0.5))],
        "infinite-scores": [few_then(-math.inf), torch.where(rank < 1, math.inf, apart)],
        "extreme-scores": [
            few_then(-1e5 * (rank + 1)),
            apart * 1e15,
            apart * 1e-15,
            few_then(-3e38),
        ],
        "nan-scores": [few_then(math.nan), few_then(-math.nan), apart.where(rank > 0, math.nan)],
    }.get(hazard, [apart])


def fault(scores, picks, count):
    """What is wrong with one row's result, or None."""
    due = min(count, len(picks))
    taken = picks[picks != -1]
    if (picks == UNWRITTEN).any():
        return "slots unwritten"
    if ((taken < 0) | (taken >= count)).any():
        return "index out of range"
    if len(taken.unique()) < len(taken):
        return "index repeated"
    if scores[:count].isnan().any():
        return None
    if (picks[:due] == -1).any():
        return "slots left empty"
    best = scores[:count].topk(due).values
    return None if scores[taken.long()].sort(descending=True).values.equal(best) else "wrong set"


def first_fault(kernel, hazard):
    ks = (512, 1024) if kernel == "sglang/v1" else (512, 2048)
    batches = (1, 8) if kernel == "vllm/cooperative" else (1, 8, 33)
    for n, rows, k in itertools.product((1024, 4096, 20000, 40000, 262144), batches, ks):
        for number, row in enumerate(rows_for(hazard, n)):
            width = n if hazard == "length-past-stride" else n + 2048
            memory = torch.full((rows + 1, width), 1e30, device=DEVICE)
            memory[:rows, :n] = row[torch.randperm(n)].to(DEVICE)
            length = {"negative-length": -1, "length-past-stride": n + 100}.get(hazard, n)
            bound = n - 100 if hazard == "length-past-bound" else width
            lengths = torch.full((rows,), length, dtype=torch.int32, device=DEVICE)
            out = torch.full((rows, k), UNWRITTEN, dtype=torch.int32, device=DEVICE)
            try:
                call(kernel, memory[:rows], lengths, out, bound)
                seen = fault(memory[0], out[0], max(0, min(length, bound)))
            except RuntimeError as problem:
                if "illegal" not in str(problem):
                    raise
                seen = "illegal access"
            if seen:
                return f"{seen}: {rows} x {n}, k {k}, input {number}"
    return None


if __name__ == "__main__":
    torch.manual_seed(0)
    found = {}
    for name in sys.argv[2:]:
        found[name] = first_fault(sys.argv[1], name)
        if (found[name] or "").startswith("illegal access"):
            break  # CUDA is lost to this process
    print(json.dumps(found))
