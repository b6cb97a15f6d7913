"""Calls an engine's top-k on given scores, and judges it, with nothing of the suite."""

import importlib
import importlib.util
import itertools
import time
from pathlib import Path

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNWRITTEN = -12345
RACE_SECONDS = 60  # some faults show in one call of many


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
            module.topk_transform_ragged_v2(scores, lengths, out_offsets=zeros, out_indices=out)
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


def first_fault(kernel, case):
    rows, k = len(case["steps"][0]["lengths"]), case["k"]
    deadline = time.monotonic() + RACE_SECONDS
    for turn, step in enumerate(itertools.cycle(case["steps"])):
        if turn >= len(case["steps"]) and time.monotonic() > deadline:
            break
        memory = torch.full((rows + 1, case["stride"]), 1e30, dtype=step["scores"].dtype)
        memory[:rows, : case["width"]] = step["scores"]
        scores = memory.to(DEVICE, copy=True)[:rows, : case["width"]]
        slots = torch.full((rows + 2, k), UNWRITTEN, dtype=torch.int32, device=DEVICE)
        call(kernel, scores, step["lengths"].to(DEVICE), slots[1:-1], case["max_seq_len"])
        slots = slots.cpu()
        if (slots[[0, -1]] != UNWRITTEN).any():
            return "wrote outside out"
        for row, length in enumerate(step["lengths"].tolist()):
            count = max(0, min(length, case["stride"], case["max_seq_len"]))
            if seen := fault(memory[row], slots[row + 1], count):
                return f"row {row}: {seen}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
