"""A second opinion on one engine's router, which uses nothing of the suite.

    python confirm_router.py KERNEL HAZARD...

Prints, as JSON, what is wrong on an input of each hazard, or null.
"""

import importlib
import importlib.util
import json
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
SCALE = 1.5


def vllm_route(kernel, logits, bias):
    folder = Path(importlib.util.find_spec("vllm").origin).parent
    if kernel == "router-cuda":
        torch.ops.load_library(folder / "_moe_C_stable_libtorch.abi3.so")
        weights = logits.new_empty(len(logits), 6)
        ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        operator = torch.ops._moe_C.topk_softplus_sqrt
        operator(weights, ids, sources, logits, True, SCALE, bias, None, None, None)
        return weights, ids
    importlib.import_module("vllm.triton_utils")
    platform = SimpleNamespace(is_cuda=lambda: True, is_arch_support_pdl=lambda: False)
    sys.modules["vllm.platforms"].current_platform = platform
    sys.path.append(str(folder / "model_executor/layers/fused_moe/router"))
    return importlib.import_module("dsv4_topk").dsv4_topk(logits, bias, torch.int32, SCALE)


def sglang_route(kernel, logits, bias):
    options = {"routed_scaling_factor": SCALE, "apply_routed_scaling_factor_on_output": True}
    if kernel != "router-warp":  # a bias that is not aligned keeps the gate on its Triton kernel
        bias = torch.cat((bias[:1], bias))[1:]
    if kernel.endswith("log1p"):
        options.update(sqrtsoftplus_log1p=True, renormalize_epsilon=1e-20)
    gate = importlib.import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate
    return gate(logits, bias, 6, "sqrtsoftplus", **options)


def inputs(hazard):
    """Pairs of one row of logits and a bias."""
    ramp, zero = torch.linspace(0, 3, 384), torch.zeros(384)

    def only(count, values, rest):
        return values.where(torch.arange(384) >= 384 - count, rest)

    return {
        "low-logits": [(ramp - 22, zero), (ramp - 12, zero)],
        "high-logits": [(only(383, ramp, 90), zero), (only(383, ramp, 3e38), zero)],
        "vanishing-scores": [(ramp - 200, zero)],
        "infinite-logits": [(only(2, ramp, -math.inf), zero), (only(383, ramp, math.inf), zero)],
        "nan-logits": [(only(n, ramp, math.nan), zero) for n in (0, 2, 383)],
        "extreme-bias": [(ramp, only(2, zero, -3e38)), (ramp, ramp - 1e30)],
        "non-finite-bias": [(ramp, only(2, zero, x)) for x in (-math.inf, math.inf, math.nan)],
    }.get(hazard, [(ramp, zero)])


def fault(logits, bias, weights, ids):
    if len(set(ids.tolist())) < 6 or not all(0 <= expert < 384 for expert in ids.tolist()):
        return f"ids {ids.tolist()}"
    scores = torch.nn.functional.softplus(logits.double()).sqrt()
    keys, taken = (scores + bias).float(), scores[ids.long()]
    if logits.max() < -100:
        return f"weights {weights.tolist()}" if weights.isnan().any() else None
    if keys.isnan().any():
        return None
    if not keys[ids.long()].sort(descending=True).values.equal(keys.topk(6).values):
        return f"ids {ids.tolist()}, not {keys.topk(6).indices.tolist()}"
    due = taken / taken.sum() * SCALE
    if due.isfinite().all() and not torch.allclose(weights.double(), due, rtol=1e-4, atol=1e-12):
        return f"weights {weights.tolist()}, not {due.tolist()}"
    return None


def first_fault(target, hazard):
    engine, kernel = target.split("/")
    route = vllm_route if engine == "vllm" else sglang_route
    for number, (logits, bias) in enumerate(inputs(hazard)):
        weights, ids = route(kernel, logits[None].to(DEVICE), bias.to(DEVICE))
        if seen := fault(logits, bias, weights[0].cpu(), ids[0].cpu()):
            return f"input {number}: {seen}"
    return None


if __name__ == "__main__":
    print(json.dumps({hazard: first_fault(sys.argv[1], hazard) for hazard in sys.argv[2:]}))
