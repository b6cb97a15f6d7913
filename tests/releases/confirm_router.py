"""Calls an engine's router on given logits, and judges it, with nothing of the suite."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def vllm_route(kernel, logits, bias, top_k, scale):
    folder = Path(importlib.util.find_spec("vllm").origin).parent
    if kernel == "router-cuda":
        torch.ops.load_library(folder / "_moe_C_stable_libtorch.abi3.so")
        weights = logits.new_empty(len(logits), top_k)
        ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        operator = torch.ops._moe_C.topk_softplus_sqrt
        operator(weights, ids, sources, logits, True, scale, bias, None, None, None)
        return weights, ids
    importlib.import_module("vllm.triton_utils")
    platform = SimpleNamespace(is_cuda=lambda: True, is_arch_support_pdl=lambda: False)
    sys.modules["vllm.platforms"].current_platform = platform
    sys.path.append(str(folder / "model_executor/layers/fused_moe/router"))
    return importlib.import_module("dsv4_topk").dsv4_topk(logits, bias, torch.int32, scale)


def sglang_route(kernel, logits, bias, top_k, scale):
    options = {"routed_scaling_factor": scale, "apply_routed_scaling_factor_on_output": True}
    if kernel != "router-warp":  # a bias that is not aligned keeps the gate on its Triton kernel
        bias = torch.cat((bias[:1], bias))[1:]
    if kernel.endswith("log1p"):
        options.update(sqrtsoftplus_log1p=True, renormalize_epsilon=1e-20)
    gate = importlib.import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate
    return gate(logits, bias, top_k, "sqrtsoftplus", **options)


def sglang_hash(kernel, logits, token_ids, table, scale):
    name = {"router-hash": "dsv4.hash_topk"}.get(kernel, "triton_hash_topk.hash_topk_triton")
    route = pkgutil.resolve_name(f"sglang.kernels.ops.moe.{name}")
    weights, ids = route(logits, token_ids.long(), table.int(), 0, scale, "sqrtsoftplus")
    return weights * scale, ids


def fault(logits, bias, scale, weights, ids, listed):
    """What is wrong with one row's result, by a margin that rounding cannot explain, or None."""
    if len(set(ids.tolist())) < len(ids) or ids.min() < 0 or ids.max() >= len(bias):
        return f"ids {ids.tolist()}"
    scores = torch.nn.functional.softplus(logits.double()).sqrt()
    keys, taken = scores + bias, scores[ids.long()]
    if listed is not None and sorted(ids.tolist()) != sorted(listed.tolist()):
        return f"ids {ids.tolist()}, not {listed.tolist()}"
    if keys.isnan().any():
        return None
    if (logits if listed is None else logits[listed.long()]).max() < -87:
        return f"weights {weights.tolist()}" if weights.isnan().any() else None
    best = keys.topk(len(ids))
    if listed is None and not keys[ids.long()].sort(descending=True).values.allclose(
        best.values, 1e-5, 0
    ):
        return f"ids {ids.tolist()}, not {best.indices.tolist()}"
    due = taken / taken.sum() * scale
    if due.isfinite().all() and not weights.double().allclose(due, 1e-5, 1e-18):
        return f"weights {weights.tolist()}, not {due.tolist()}"
    return None


def first_fault(target, case):
    engine, kernel = target.split("/")
    route = vllm_route if engine == "vllm" else sglang_route
    for step in case["steps"]:
        logits, bias, scale = step["logits"], step["bias"], case["scale"]
        stride = case["strides"]["row"] or case["experts"]
        given = logits.new_zeros(len(logits), stride, device=DEVICE)[:, : case["experts"]]
        given.copy_(logits)
        if case["vocabulary"]:
            table, token_ids = step["hash_table"], step["token_ids"]
            routed = sglang_hash(kernel, given, token_ids.to(DEVICE), table.to(DEVICE), scale)
        else:
            routed = route(kernel, given, bias.to(DEVICE), case["top_k"], scale)
        torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        for row, (weights, ids) in enumerate(zip(*routed, strict=True)):
            listed = table[token_ids[row]] if case["vocabulary"] else None
            if seen := fault(logits[row], bias, scale, weights.cpu(), ids.cpu(), listed):
                return f"row {row}: {seen}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
