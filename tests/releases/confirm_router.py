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


def vllm_operator(logits, top_k, scale, bias=None, token_ids=None, table=None, is_padding=None):
    folder = Path(importlib.util.find_spec("vllm").origin).parent
    torch.ops.load_library(folder / "_moe_C_stable_libtorch.abi3.so")
    weights = logits.new_empty(len(logits), top_k)
    sources = torch.empty_like(weights, dtype=torch.int32)
    ids = torch.empty_like(sources, dtype=None if table is None else table.dtype)
    operator = torch.ops._moe_C.topk_softplus_sqrt
    operator(weights, ids, sources, logits, True, scale, bias, token_ids, table, is_padding)
    return weights, ids


def vllm_route(kernel, logits, bias, top_k, scale, shared):
    if kernel == "router-cuda":
        return vllm_operator(logits, top_k, scale, bias)
    package = "vllm.model_executor.layers.fused_moe.router"
    layer = shared and importlib.import_module(f"{package}.fused_topk_bias_router")
    importlib.import_module("vllm.triton_utils")
    platform = SimpleNamespace(is_cuda=lambda: True, is_arch_support_pdl=lambda: False)
    sys.modules["vllm.platforms"].current_platform = platform
    folder = Path(importlib.util.find_spec("vllm").origin).parents[1]
    sys.path.append(str(folder / package.replace(".", "/")))
    triton = importlib.import_module("dsv4_topk")
    if not layer:
        return triton.dsv4_topk(logits, bias, torch.int32, scale)
    layer.dsv4_topk, layer.can_use_dsv4_topk = triton.dsv4_topk, triton.can_use_dsv4_topk
    options = {"scoring_func": "sqrtsoftplus", "num_fused_shared_experts": shared}
    router = layer.FusedTopKBiasRouter(top_k, len(bias), bias, True, scale, **options)
    return router._compute_routing(logits, logits, None)


def sglang_route(kernel, logits, bias, top_k, scale, shared):
    options = {"routed_scaling_factor": scale, "apply_routed_scaling_factor_on_output": True}
    if kernel == "router-vision":
        return sglang_vision(logits, bias, top_k, shared, options)
    if kernel != "router-warp":  # a bias that is not aligned keeps the gate on its Triton kernel
        bias = torch.cat((bias[:1], bias))[1:]
    if kernel.endswith("log1p"):
        options.update(sqrtsoftplus_log1p=True, renormalize_epsilon=1e-20)
    gate = importlib.import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate
    return gate(logits, bias, top_k + shared, "sqrtsoftplus", shared, **options)


def sglang_vision(logits, bias, top_k, shared, options):
    layout = pkgutil.resolve_name("sglang.srt.configs.shared_experts:SharedExpertsConfig")
    config = pkgutil.resolve_name("sglang.srt.layers.moe.topk:TopKConfig")(
        top_k + shared, shared_experts=layout(num_fused_shared_experts=shared), **options
    )
    layer = SimpleNamespace(
        layer_id=0,
        gate=SimpleNamespace(e_score_correction_bias=bias, e_score_correction_bias_vl=bias),
        topk=SimpleNamespace(topk_config=config, routing_inputs=lambda: (None, None)),
    )
    route = pkgutil.resolve_name("sglang.srt.multimodal.dsv41.vl_routing:vision_topk")
    return route(layer, logits, None)[:2]


def sglang_hash(kernel, logits, token_ids, table, scale, shared):
    name = {"router-hash": "dsv4.hash_topk"}.get(kernel, "triton_hash_topk.hash_topk_triton")
    route = pkgutil.resolve_name(f"sglang.kernels.ops.moe.{name}")
    weights, ids = route(logits, token_ids.long(), table.int(), shared, scale, "sqrtsoftplus")
    return weights * scale, ids


def amid(table, fill):
    """The same table, with rows of `fill` on either side."""
    return torch.nn.functional.pad(table, (0, 0, 8, 8), value=fill)[8:-8]


def sglang_read_outside(kernel, logits, token_ids, table):
    """Its kernel is not told of padding, so it returns what it read: here, just off the table."""
    tokens, marker = token_ids.long().clamp(-1, len(table)), logits.shape[1] - 1
    _, ids = sglang_hash(kernel, logits, tokens, amid(table.int(), marker), 1.0, 0)
    for row in (ids == marker).all(1).nonzero().flatten().tolist():
        return f"row {row}: token {tokens[row]} was looked up, in a table of {len(table)}"
    return None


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


def shared_fault(experts, weights, ids):
    if ids.tolist() != list(range(experts, experts + len(ids))):
        return f"shared ids {ids.tolist()}"
    return None if ((weights - 1).abs() < 1e-5).all() else f"shared weights {weights.tolist()}"


def routed(target, case, step, live):
    engine, kernel = target.split("/")
    on_device = {name: tensor.to(DEVICE) for name, tensor in step.items()}
    top_k, scale, shared = case["top_k"], case["scale"], case["shared_experts"]
    stride = case["strides"]["row"] or case["experts"]
    logits = on_device["logits"].new_zeros(case["rows"], stride)[:, : case["experts"]]
    logits.copy_(step["logits"])
    if not case["vocabulary"]:
        route = vllm_route if engine == "vllm" else sglang_route
        return route(kernel, logits, on_device["bias"], top_k, scale, shared)
    token_ids, table = on_device["token_ids"], on_device["hash_table"]
    if engine == "sglang":
        return sglang_hash(kernel, logits, token_ids, table, scale, shared)
    is_padding = torch.arange(len(logits), device=DEVICE) >= live
    table = amid(table, 2**30)  # it masks its result, so only a fault can show a read
    return vllm_operator(logits, top_k, scale, None, token_ids.to(table.dtype), table, is_padding)


def first_fault(target, case):
    top_k = case["top_k"]
    for step in case["steps"]:
        if case["padding_tokens"] and target.startswith("sglang/"):
            given = (step[name].to(DEVICE) for name in ("logits", "token_ids", "hash_table"))
            return sglang_read_outside(target.partition("/")[2], *given)
        live = int(step.get("live_rows", case["rows"]))
        results = routed(target, case, step, live)
        torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        for row, (weights, ids) in enumerate(zip(*(r.cpu()[:live] for r in results), strict=True)):
            listed = step["hash_table"][step["token_ids"][row]] if case["vocabulary"] else None
            inputs = step["logits"][row], step["bias"], case["scale"]
            seen = fault(*inputs, weights[:top_k], ids[:top_k], listed)
            if seen := seen or shared_fault(case["experts"], weights[top_k:], ids[top_k:]):
                return f"row {row}: {seen}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
