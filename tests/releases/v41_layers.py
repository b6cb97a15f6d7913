"""Runs two of V4.1's layers as an engine wires them, and prints the oracle's verdicts as JSON.

Which pre mix a sublayer gets is decided by the model's code, and not by a kernel. So that code runs
here, on the engine's torch and Triton forms, around stand-ins for attention, experts and norms.
"""

import ast
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch

from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.contracts.mhc.oracle import Mixed
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.run.subject import repaired_interpreter

TOKENS, HIDDEN, NORM_EPS = 5, 64, 1e-20


def rms_norm(values, weight):
    return torch.rms_norm(values.float(), [HIDDEN], weight.float(), NORM_EPS).bfloat16()


class Sublayer:
    """Its weights, and what passed through it."""

    def __init__(self):
        self.weights = {
            "fn": torch.randn(24, 4 * HIDDEN) / 16,
            "scale": torch.rand(3),
            "base": 2 * torch.randn(24),
            "norm_weight": torch.randn(HIDDEN).bfloat16(),
        }
        self.seen = {}

    def __call__(self, layer_input):
        self.seen["layer_input"], self.x = layer_input, torch.randn_like(layer_input)
        return self.x

    def saw(self, streams, post, comb, pre):
        self.seen.update(new_streams=streams, next_post=post, next_comb=comb, next_pre=pre)


def run_vllm(embedding, sublayers):
    from vllm.model_executor.kernels.mhc import torch as forms
    from vllm.models.deepseek_v41.nvidia.ops.mhc import hc_expand

    turns = iter(sublayers)

    def pre_step(streams, *layer, norm_weight, norm_eps, pre_mix=None, x=None, **_):
        post, comb, total, pre = forms.mhc_pre_delayed_torch(streams, *layer, pre_mix, x)
        next(turns).saw(streams, post.squeeze(2), comb, pre)
        return post, comb, rms_norm(total, norm_weight), pre

    def fused_step(x, streams, post, comb, *layer, **options):
        new = forms.mhc_post_torch(x, streams, post, comb)
        return new, *pre_step(new, *layer, **options), None

    # Importing the model's module would take every backend of every layer.
    tree = ast.parse((folder_of("vllm") / "models/deepseek_v41/nvidia/model.py").read_text())
    (layer,) = (node for node in tree.body if getattr(node, "name", "") == "DeepseekV4DecoderLayer")
    (forward,) = (node for node in layer.body if getattr(node, "name", "") == "forward")
    names = {"mhc_pre_delayed_tilelang": pre_step, "mhc_shifted_post_pre": fused_step}
    names.update(torch=torch, hc_expand=hc_expand)
    exec(f"from __future__ import annotations\n{ast.unparse(forward)}", names)

    x, carried = embedding, ()
    for attn, ffn in zip(sublayers[::2], sublayers[1::2], strict=True):
        layer = SimpleNamespace(hc_mult=4, hc_eps=1e-6, hc_post_alpha=2.0, hc_sinkhorn_iters=20)
        off = "mhc_stream ampere_mhc engram use_sequence_parallel fuse_mhc_all_reduce"
        vars(layer).update(dict.fromkeys(off.split()), rms_norm_eps=NORM_EPS)
        layer.hc_attn_fn_broadcast = attn.weights["fn"].view(24, 4, -1).sum(1)
        layer.attn = lambda positions, x, _, sublayer=attn: sublayer(x)
        layer.ffn = lambda x, *_, sublayer=ffn: sublayer(x)
        for name, own in (("attn", attn.weights), ("ffn", ffn.weights)):
            norm = SimpleNamespace(weight=own["norm_weight"], variance_epsilon=NORM_EPS)
            vars(layer).update({f"hc_{name}_{key}": own[key] for key in ("fn", "scale", "base")})
            vars(layer).update({f"{name}_norm": norm, f"hc_{name}_boundary_weight": None})
        x, streams, post, comb, pre, _ = names["forward"](layer, x, None, None, *carried)
        carried = pre, post, comb, streams


def run_sglang(embedding, sublayers):
    os.environ["SGLANG_OPT_USE_TILELANG_MHC_POST"] = "0"
    sys.modules["sglang.srt.models.deepseek_v2"] = mock.Mock()  # for one type's name
    from sglang.kernels.ops.layernorm import mhc as kernels
    from sglang.srt.models import deepseek_v4_mhc as mhc

    kernels.hc_split_sinkhorn = kernels._hc_split_sinkhorn_triton
    config = mhc.HcConfig(4, 20, 1e-6, NORM_EPS, HIDDEN, pre_from_prev=True, cp_prefill=False)
    state = mhc.HcState(kernels.hc_broadcast(embedding, 4))
    for sublayer in sublayers:
        *weights, weight = sublayer.weights.values()
        hc = mhc.HcSubLayer(config, *weights, lambda total, w=weight: rms_norm(total, w))
        streams, x = state.residual, sublayer(mhc.combine(hc, state))
        pre, post, comb = mhc.mix_stats(hc, streams)
        sublayer.saw(streams, post, comb, pre)
        state = mhc.run_attn_post(hc, x, streams, stats_stream=None, next=None, world_size=1)


def symptoms(embedding, sublayers, carried):
    """For each sublayer, None if the oracle accepts it."""
    inputs = {"embedding": embedding, "pre_mix": torch.eye(4)[:1].expand(TOKENS, 4)}
    for sublayer in sublayers:
        seen = sublayer.seen
        if not carried:
            del inputs["pre_mix"]
        try:
            yield Mixed(inputs | sublayer.weights, seen, "float32", NORM_EPS).expect_right()
        except Violation as violation:
            yield violation.symptom
        inputs = {name: seen[f"next_{name}"] for name in ("post", "comb")}
        inputs.update(streams=seen["new_streams"], x=sublayer.x, pre_mix=seen["next_pre"])


if __name__ == "__main__":
    repaired_interpreter()
    torch.manual_seed(0)
    given = torch.randn(TOKENS, HIDDEN).bfloat16(), [Sublayer() for _ in range(4)]
    {"vllm": run_vllm, "sglang": run_sglang}[sys.argv[1]](*given)
    print(json.dumps({"v4.1": [*symptoms(*given, True)], "v4": [*symptoms(*given, False)]}))
