"""Calls an engine's mHC on given tensors, and judges it, with nothing of the suite."""

import contextlib
import importlib
import os
import pkgutil
from types import SimpleNamespace
from unittest import mock

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

EPS = 1e-6
INPUTS = "streams embedding x post comb pre_mix fn scale base norm_weight"
# The order in which the engines return things.
PRE = "next_post next_comb layer_input"
FUSED, MIXES = f"new_streams {PRE}", "next_pre next_post next_comb"


def vllm_call(kernel, t):
    """The names of the results, and the results."""

    def run(name, *arguments, **options):
        module, _, name = name.partition(":")
        home = {
            "ops": "vllm.models.deepseek_v41.nvidia.ops.mhc",
            "cute": "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.mhc",
        }.get(module, f"vllm.model_executor.kernels.mhc.{module}")
        return pkgutil.resolve_name(f"{home}:{name}")(*arguments, **options)

    layer = (t.fn, t.scale, t.base, t.norm_eps, EPS, EPS, 2.0, 20)
    norm = {"norm_weight": t.norm_weight, "norm_eps": t.norm_eps}
    delayed = {"pre_mix": t.pre_mix, **norm}
    back = t.x is not None and (t.x, t.streams, t.post[..., None], t.comb)
    folded = t.fn is not None and t.fn.view(24, 4, -1).sum(1)
    head = t.fn is not None and (t.streams, t.fn[:4], t.scale[:1], t.base[:4])
    match kernel:
        case "pre":
            return PRE, run("tilelang:mhc_pre_tilelang", t.streams, *layer, **norm)
        case "pre-torch":
            return PRE, run("torch:mhc_pre_torch", t.streams, *layer)
        case "first":
            name = "tilelang:mhc_pre_broadcast_tilelang"
            return FUSED, run(name, t.embedding, *layer, **norm, fn_broadcast=folded)
        case "post":
            return "new_streams", [run("tilelang:mhc_post_tilelang", *back)]
        case "post-torch":
            return "new_streams", [run("torch:mhc_post_torch", *back)]
        case "fused" | "fused-in-place":
            name = "tilelang:mhc_fused_post_pre_tilelang" + "_reuse_residual" * (kernel != "fused")
            return FUSED, run(name, *back, *layer, **norm)
        case "head":
            name = "tilelang:hc_head_fused_kernel_tilelang"
            return "layer_input", [run(name, *head, t.norm_eps, EPS)]
        case "head-triton":
            out = torch.empty_like(t.streams[:, 0])
            run("triton:_hc_head_triton", *head, out, out.shape[1], t.norm_eps, EPS, 4)
            return "layer_input", [out]
        case "delayed-pre":
            name = "tilelang:mhc_pre_delayed_tilelang"
            return f"{PRE} next_pre", run(name, t.streams, *layer, **delayed)
        case "delayed-torch":
            name = "torch:mhc_pre_delayed_torch"
            return f"{PRE} next_pre", run(name, t.streams, *layer, t.pre_mix)
        case "delayed-fused":
            name = "tilelang:mhc_fused_post_pre_delayed_tilelang"
            return f"{FUSED} next_pre", run(name, *back, *layer, **delayed)[:5]
        case "delayed-first":
            new = run("ops:hc_expand", t.embedding, 4)
            rest = run("ops:mhc_pre_delayed_ampere", new, folded, *layer[1:], x=t.embedding, **norm)
            return f"{FUSED} next_pre", (new, *rest)
        case "expand":
            return "new_streams", [run("ops:hc_expand", t.embedding, 4)]
        case "cute-pre":
            return f"{PRE} next_pre", run("cute:mhc_pre", t.streams, *layer, x=None, **delayed)
        case "cute-fused":
            return f"{FUSED} next_pre", run("cute:mhc_post_pre", *back, *layer, **delayed)[:5]
        case "cute-mixes":
            mixes = run("cute:mhc_coefficients", None, t.streams, None, None, *layer)
            return "next_post next_comb next_pre", mixes
        case "collapse":
            return "layer_input", [run("triton:hc_collapse_triton", t.streams, t.pre_mix)]
        case "post-collapse":
            name = "triton:mhc_post_collapse_rms_norm_triton"
            return "new_streams layer_input", run(name, t.streams, t.x, *back[2:], **delayed)
    raise ValueError(kernel)


def sglang_call(kernel, t):
    def module(name):
        return importlib.import_module(f"sglang.kernels.ops.layernorm.{name}")

    mhc = module("mhc")
    mhc.get_parallel = mock.Mock()
    mhc.use_symmetric_memory = lambda group, disabled: contextlib.nullcontext()
    mhc.is_allocation_symmetric = mhc.is_dsa_prefill_cp_interleave = lambda: False
    layer = (t.fn, t.scale, t.base, t.norm_eps, EPS, EPS, 2.0, 20)
    norm = {"norm_weight": t.norm_weight, "norm_eps": t.norm_eps}
    back = t.x is not None and (t.x, t.streams, t.post[..., None], t.comb)
    flat = t.streams is not None and t.streams.flatten(1)
    match kernel:
        case "pre":
            return PRE, mhc.mhc_pre(t.streams, *layer, **norm)
        case "pre-torch":
            return PRE, mhc._mhc_pre_torch(t.streams, *layer)
        case "post":
            return "new_streams", [mhc.mhc_post(*back)]
        case "post-torch":
            return "new_streams", [mhc._mhc_post_torch(*back)]
        case "post-split":
            return "new_streams", [module("mhc_post_split_h").mhc_post_split_h(*back)]
        case "fused":
            return FUSED, mhc.mhc_fused_post_pre(*back, *layer, **norm)
        case "broadcast":
            return "new_streams", [mhc.hc_broadcast(t.embedding, 4)]
        case "head":
            head = (t.streams, t.fn[:4], t.scale[:1], t.base[:4], t.norm_eps, EPS)
            return "layer_input", [module("mhc_head").fused_hc_head(*head)]
        case "mixes":
            return MIXES, mhc.hc_mix_stats_sinkhorn(flat, *layer[:3], 4, 20, t.norm_eps, EPS)
        case "mixes-bf16x3":
            mhc.get_platform = lambda: SimpleNamespace(is_sm90=True)
            parts, step = mhc.split_bf16_hc_weight(t.fn), mhc.hc_mix_stats_sinkhorn_bf16x3
            return MIXES, step(flat, parts, t.scale, t.base, 20, t.norm_eps, EPS)
        case "mixes-split" | "mixes-split-triton":
            split = mhc._hc_split_sinkhorn_triton if "triton" in kernel else mhc.hc_split_sinkhorn
            return MIXES, split(mhc.hc_mix_stats(flat, t.fn, t.norm_eps)[:, None], t.scale, t.base)
        case "combine":
            return "layer_input", [mhc.mhc_combine(flat, t.pre_mix, 4, flat.dtype)]
        case "combine-norm":
            step = module("hc_combine_norm").hc_combine_norm
            return "layer_input", [step(flat, t.pre_mix, t.norm_weight, t.norm_eps)]
        case "mean":
            return "layer_input", [mhc.mhc_stream_mean(t.streams)]
    raise ValueError(kernel)


def in_float64(t):
    def unit(values):
        return values / (values.square().mean(-1, keepdim=True) + t.norm_eps).sqrt()

    streams = t.embedding[:, None].repeat(1, 4, 1) if t.streams is None else t.streams
    if t.x is not None:
        streams = t.comb.mT @ streams + t.post[..., None] * t.x[:, None]
    due = {"new_streams": streams, "next_pre": torch.full_like(streams[..., 0], 0.25)}
    if t.fn is not None:
        scales = t.scale[[0] * 4 + [1] * 4 + [2] * 16]
        pre, post, comb = (unit(streams.flatten(1)) @ t.fn.T * scales + t.base).split([4, 4, 16], 1)
        comb = comb.reshape(-1, 4, 4).softmax(2) + EPS
        for axis in ([1, 2] * 20)[:-1]:
            comb = comb / (comb.sum(axis, keepdim=True) + EPS)
        due.update(next_pre=pre.sigmoid() + EPS, next_post=2 * post.sigmoid(), next_comb=comb)
    total = ((due["next_pre"] if t.pre_mix is None else t.pre_mix)[..., None] * streams).sum(1)
    return {**due, "layer_input": total if t.norm_weight is None else unit(total) * t.norm_weight}


def first_fault(target, case):
    """By a margin that rounding cannot explain, or None."""
    engine, _, kernel = target.partition("/mhc-")
    names = INPUTS.split()
    for step in case["steps"]:
        given, exact = (
            SimpleNamespace(
                **{n: step[n].to(DEVICE, dtype, copy=True) if n in step else None for n in names},
                norm_eps=case["norm_eps"],
            )
            for dtype in (None, torch.float64)
        )
        try:
            returned, results = (vllm_call if engine == "vllm" else sglang_call)(kernel, given)
        except (ArithmeticError, AssertionError, RuntimeError) as problem:
            if "CUDA error" in str(problem) or case["tokens"]:
                raise
            return f"{type(problem).__name__}: {problem}".splitlines()[0]
        torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        dues = in_float64(exact)
        for name, result in zip(returned.split(), results, strict=True):
            got, due = result.double().flatten(1), dues[name].flatten(1)
            margin = 2**-6 if result.dtype == torch.bfloat16 else 2**-13
            if given.scale is not None:  # which multiplies the projection's error
                margin += 2**-8 * given.scale.abs().max()
            off = ~((got - due).abs() <= margin * due.abs().amax(1, keepdim=True))
            for token, at in (off & due.isfinite().all(1, keepdim=True)).nonzero()[:1].tolist():
                return f"{name} of token {token}, at {at}: {got[token, at]}, not {due[token, at]}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
