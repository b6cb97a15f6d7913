"""Calls an engine's indexer on given tensors, and judges it, with nothing of the suite."""

import importlib
import os
from unittest import mock

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

ROCM = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
V41 = "vllm.models.deepseek_v41.nvidia"
SGLANG = "sglang.kernels.ops.attention.dsv4"
FLAT = ("keys", "key_scales")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decoded(elements, scales):
    """From bytes."""
    if elements.shape[-1] == 128:
        factors = 1 if scales is None else scales.contiguous().view(torch.float32).double()
        return elements.contiguous().view(torch.float8_e4m3fn).double() * factors
    codes = torch.stack((elements & 15, elements >> 4), -1).flatten(-2).long()
    return E2M1.to(codes.device)[codes] * 2 ** (scales.double() - 127).repeat_interleave(32, -1)


def keys_of(step, case, token, length):
    if not (pool := case["pool"]):
        own = slice(start := int(step["row_starts"][token]), start + length)
        return decoded(*(step[n].view(torch.uint8).view(case["flat_keys"], -1)[own] for n in FLAT))
    size, width = pool["page_size"], step["paged_keys"].shape[2] - 4
    row = step["block_table"][token // (case["per_request"] if case["grouped"] else 1)]
    pages = step["paged_keys"].flatten(1)[row[: -(-length // size)].long() - pool["first_page"]]
    parts = pages[:, : size * width].reshape(-1, width), pages[:, size * width :].reshape(-1, 4)
    return decoded(*parts)[:length]


def placed(pages, pool):
    """At the case's stride, and as far into their cache."""
    count, stride = pool["first_page"] + len(pages), pool["page_stride"]
    memory = torch.empty(count * stride, dtype=torch.uint8, device=DEVICE)
    whole = memory.as_strided((count, *pages.shape[1:]), (stride, pages.shape[2], 1))
    whole[pool["first_page"] :] = pages
    return whole


def vllm_call(name, given, width, next_n):
    q, weights, lengths = (given[n] for n in ("q", "weights", "lengths"))
    pages, table, starts = map(given.get, ("paged_keys", "block_table", "row_starts"))
    if name == "deepgemm-flat":
        score = importlib.import_module("vllm.utils.deep_gemm").fp8_fp4_mqa_logits
        return score(
            (q, None), tuple(map(given.get, FLAT)), weights, starts, starts + lengths, width
        )
    if name in ("ampere-flat", "ampere-paged", "hopper-candidates"):
        module = importlib.import_module(f"{V41}.specialized_decode.ampere.mqa_logits")
        if name == "ampere-flat":
            rest = (*map(given.get, FLAT), weights, starts, starts + lengths, width)
            return module.mqa_logits(q, given["q_scales"], *rest)
        call = (q, given.get("q_scales"), pages, weights, lengths, table, next_n)
        if name == "ampere-paged":
            return module.paged_mqa_logits(*call, width, group=next_n)
        return module.candidate_mqa_logits(*call, all_blocks(lengths), 8)[0]
    if name == "candidate-logits":
        module = importlib.import_module(f"{V41}.ops.candidate_paged_logits")
        blocks, ends = all_blocks(lengths).clamp(min=0), lengths.clamp(min=0)
        physical = table.repeat_interleave(next_n, 0).gather(1, blocks.long() * 8 // pages.shape[1])
        scores = weights.new_empty(len(q), 16384)
        call = (q, pages, weights, blocks, physical, ends, scores)
        module.candidate_paged_logits(*call, sparse_block_size=8)
        return scores
    q, lengths = (each.unflatten(0, (len(table), next_n)) for each in (q, lengths))
    call = (pages[:, :, None], weights, lengths, table)
    if name == "deepgemm-paged":
        module = importlib.import_module("vllm.utils.deep_gemm")
        plan = module.get_paged_mqa_logits_metadata(lengths, pages.shape[1], module.get_num_sms())
        return module.fp8_fp4_paged_mqa_logits((q, None), *call, plan, width)
    module = importlib.import_module(ROCM)
    if name == "rocm-paged-triton":
        workspace = weights.new_empty(len(weights), width)
        with mock.patch.object(module, "_decode_logits_workspace", return_value=workspace):
            return module.rocm_fp8_paged_mqa_logits_triton(q, *call, width)
    assert name in ("rocm-paged-torch", "rocm-paged-tiled"), f"it has no opinion on {name}"
    return module.fp8_paged_mqa_logits_torch(q, *call, width)  # tiles change only one line of it


def all_blocks(lengths):
    blocks = torch.arange(2048, dtype=torch.int32, device=DEVICE)
    return torch.where(blocks * 8 < lengths[:, None], blocks, -1)


def sglang_call(name, given, width, next_n):
    q, weights, lengths = (given[n] for n in ("q", "weights", "lengths"))
    pages, table, starts = map(given.get, ("paged_keys", "block_table", "row_starts"))
    if name == "deepgemm-flat":
        score, keys = importlib.import_module("deep_gemm").fp8_mqa_logits, map(given.get, FLAT)
        return score(q, tuple(keys), weights, starts, starts + lengths, False, width)
    if name.startswith("fp4-"):
        score = importlib.import_module(f"{SGLANG}.fp4_indexer").fp4_index_logits_paged
        size, q = pages.shape[1], decoded(q, given["q_scales"]).bfloat16()
        slots = (table[:, :, None] * size + torch.arange(size, device=DEVICE)).flatten(1).int()
        requests = torch.arange(len(q), device=DEVICE) // next_n
        call = (q, weights, requests, slots, lengths, pages.flatten(1), size, width, 1)
        return score(*call, rows_per_request=next_n)
    if name == "deepgemm-paged":
        module, lengths = importlib.import_module("deep_gemm"), lengths[:, None]
        planner = importlib.import_module(f"{SGLANG}.attn").get_paged_mqa_logits_metadata
        score, plan = module.fp8_paged_mqa_logits, planner(lengths, 64, module.get_num_sms())
    else:
        assert name.startswith("indexer-torch"), f"it has no opinion on {name}"
        module = importlib.import_module("sglang.srt.layers.attention.dsv4.indexer")
        score, plan = (
            getattr(module, "fp8_paged_mqa_logits_torch" + "_sm120" * ("120" in name)),
            None,
        )
    return score(q[:, None], pages[:, :, None], weights, lengths, table, plan, width, False)


def first_fault(target, case):
    engine, name = target.split("/")
    next_n = case["per_request"] if case["grouped"] else 1
    for step in case["steps"]:
        given = {name: tensor.to(DEVICE) for name, tensor in step.items()}
        if case["pool"]:
            given["paged_keys"] = placed(step["paged_keys"], case["pool"])
        call = vllm_call if engine == "vllm" else sglang_call
        try:
            scores = call(name, given, case["max_seq_len"], next_n).double().cpu()
            torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        except (IndexError, RuntimeError, ZeroDivisionError) as problem:
            if "CUDA error" in str(problem):
                raise
            return f"{type(problem).__name__}: {problem}"[:200]
        queries = decoded(step["q"].view(torch.uint8), step.get("q_scales"))
        for token, length in enumerate(step["lengths"].clamp(min=0).tolist()):
            weights, keys = step["weights"][token].double(), keys_of(step, case, token, length)
            dots = (queries[token] @ keys.T).relu()
            error = (scores[token, :length] - weights @ dots).abs()
            if not (error <= 0.02 * weights.abs() @ dots + 1e-6).all():
                return f"token {token}: off by {error.max()}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
