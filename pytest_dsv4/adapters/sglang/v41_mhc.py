"""SGLang's mHC for V4.1, which has one kernel for the mixes and another for the collapse."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from pytest_dsv4.adapters.hardware import MAJOR
from pytest_dsv4.adapters.hyper_connections import NARROW
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang.mhc import MHC, Results, sglang_mhc

_v41 = functools.partial(sglang_mhc, hidden=(*NARROW, 5120), norm_eps=1e-20)
_mixes = functools.partial(_v41, only="mixes", precision="float32")


@_mixes(name="sglang/mhc-mixes", path="hc_mix_stats_sinkhorn", batch_invariant=True)
def mixes(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Results:
    step = locate("hc_mix_stats_sinkhorn", MHC)
    pre, post, comb = step(streams.flatten(1), fn, scale, base, 4, 20, norm_eps, 1e-6)
    return post, comb, pre


@_mixes(
    name="sglang/mhc-mixes-bf16x3",
    path="hc_mix_stats_sinkhorn_bf16x3",
    min_rows=32,
    max_rows=65536,
    simulated=None if MAJOR == 9 else "SGLang's platform was SM90",
)
class MixesInThreeParts:
    def __init__(self, fn: Tensor) -> None:
        self.parts = locate("split_bf16_hc_weight", MHC)(fn)

    def __call__(self, streams: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Results:
        step = locate("hc_mix_stats_sinkhorn_bf16x3", MHC)
        with locate("override_platform", "sglang.srt.runtime_context")(is_sm90=True):
            pre, post, comb = step(streams.flatten(1), self.parts, scale, base, 20, norm_eps, 1e-6)
        return post, comb, pre


class _ProjectThenSplit:
    split: str

    def __call__(
        self, streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float
    ) -> Results:
        projected = locate("hc_mix_stats", MHC)(streams.flatten(1), fn, norm_eps)
        pre, post, comb = locate(self.split, MHC)(projected[:, None], scale, base, 4, 20, 1e-6)
        return post.squeeze(1), comb.squeeze(1), pre.squeeze(1)


@_mixes(
    name="sglang/mhc-mixes-split",
    path="hc_mix_stats, then hc_split_sinkhorn",
    devices="cuda",
    batch_invariant=True,
)
class SplitInTileLang(_ProjectThenSplit):
    split = "hc_split_sinkhorn"


@_mixes(
    name="sglang/mhc-mixes-split-triton",
    path="hc_mix_stats, then gfx1250's _hc_split_sinkhorn_triton",
    serves="fallback",
    empty_batches=False,  # `hc_split_sinkhorn` returns before it gets here
)
class SplitInTriton(_ProjectThenSplit):
    split = "_hc_split_sinkhorn_triton"


@sglang_mhc(name="sglang/mhc-combine", path="mhc_combine")
def combine(streams: Tensor, pre_mix: Tensor) -> Any:
    return locate("mhc_combine", MHC)(streams.flatten(1), pre_mix, 4, streams.dtype)


@_v41(
    name="sglang/mhc-combine-norm",
    path="hc_combine_norm",
    hidden=5120,
    requires="norm_weight",
    batch_invariant=True,
)
def combine_and_norm(streams: Tensor, pre_mix: Tensor, norm_weight: Tensor, norm_eps: float) -> Any:
    step = locate("hc_combine_norm", "sglang.kernels.ops.layernorm.hc_combine_norm")
    return step(streams.flatten(1), pre_mix, norm_weight, norm_eps)


@_v41(name="sglang/mhc-post-split", path="mhc_post_split_h")
def post_in_blocks(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Any:
    return locate("mhc_post_split_h", f"{MHC}_post_split_h")(x, streams, post, comb)


@sglang_mhc(name="sglang/mhc-mean", path="mhc_stream_mean", devices="cuda")
def mean(streams: Tensor) -> Any:
    out = streams.new_empty(len(streams), streams.shape[2])
    return locate("mhc_stream_mean", MHC)(streams, out=out)
