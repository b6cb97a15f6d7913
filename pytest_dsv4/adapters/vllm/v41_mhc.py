"""vLLM's mHC for V4.1, which collapses by the previous sublayer's pre mix."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.hyper_connections import CONSTANTS, NARROW
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import SINCE_0_35
from pytest_dsv4.adapters.vllm.mhc import (
    TILELANG,
    TORCH,
    TRITON,
    Results,
    vllm_mhc,
)

_OPS = "vllm.models.deepseek_v41.nvidia.ops.mhc"
_CUTE = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.mhc"

_v41 = functools.partial(vllm_mhc, hidden=(*NARROW, 5120), norm_eps=1e-20, unavailable=SINCE_0_35)
_tilelang = functools.partial(_v41, devices="cuda", requires="norm_weight")
_cute = functools.partial(
    _v41,
    devices="cuda",
    unavailable=SINCE_0_35 or only_on(9),  # SM80 projects on other kernels, with fewer bits
    max_rows=48,
    empty_batches=False,
    precision="float32",
)


class _Layer:
    def __init__(
        self, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor, norm_eps: float
    ) -> None:
        self.arguments = (fn, scale, base, norm_eps, *CONSTANTS)
        self.norm = {"norm_weight": norm_weight, "norm_eps": norm_eps}


@_tilelang(name="vllm/mhc-delayed-pre", path="mhc_pre_delayed_tilelang")
class Pre(_Layer):
    def __call__(self, streams: Tensor, pre_mix: Tensor) -> Results:
        post, comb, layer_input, pre = locate("mhc_pre_delayed_tilelang", TILELANG)(
            streams, *self.arguments, pre_mix=pre_mix, **self.norm
        )
        return layer_input, post.squeeze(-1), comb, pre


@_tilelang(name="vllm/mhc-delayed-fused", path="mhc_fused_post_pre_delayed_tilelang")
class Fused(_Layer):
    def __call__(
        self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, pre_mix: Tensor
    ) -> Results:
        step = locate("mhc_fused_post_pre_delayed_tilelang", TILELANG)
        new, post, comb, layer_input, pre, _ = step(
            x, streams, post[..., None], comb, *self.arguments, pre_mix=pre_mix, **self.norm
        )
        return new, layer_input, post.squeeze(-1), comb, pre


@_tilelang(
    name="vllm/mhc-delayed-first",
    path="hc_expand, then mhc_pre_delayed_ampere: CuTe DSL in SM90's small batches, or TileLang",
)
class FirstLayer:
    def __init__(self, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> None:
        self.arguments = (fn.view(24, 4, -1).sum(1), scale, base, norm_eps, *CONSTANTS)

    def __call__(
        self, embedding: Tensor, pre_mix: Tensor, norm_weight: Tensor, norm_eps: float
    ) -> Results:
        new = locate("hc_expand", _OPS)(embedding, 4)
        # Given no pre mix it takes the first stream, which is what `pre_mix` says here.
        post, comb, layer_input, pre = locate("mhc_pre_delayed_ampere", _OPS)(
            new, *self.arguments, x=embedding, norm_weight=norm_weight, norm_eps=norm_eps
        )
        return new, layer_input, post.squeeze(-1), comb, pre


@_v41(name="vllm/mhc-expand", path="hc_expand")
def expand(embedding: Tensor) -> Any:
    return locate("hc_expand", _OPS)(embedding, 4)


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def _overlapped(step: Any, *arguments: object, **options: object) -> Any:
    """In a graph the model computes the mixes on a second stream, and joins it before it reads."""
    side = _side_stream()
    if not torch.cuda.is_current_stream_capturing():
        return step(*arguments, **options)
    results = step(*arguments, **options, stream=side)
    torch.cuda.current_stream().wait_stream(side)
    return results


@_cute(
    name="vllm/mhc-cute-pre", path="specialized_decode.ampere.mhc.mhc_pre", requires="norm_weight"
)
class CutePre(_Layer):
    def __call__(self, streams: Tensor, pre_mix: Tensor) -> Results:
        post, comb, layer_input, pre = _overlapped(
            locate("mhc_pre", _CUTE), streams, *self.arguments, pre_mix, None, **self.norm
        )
        return layer_input, post.squeeze(-1), comb, pre


@_cute(
    name="vllm/mhc-cute-fused",
    path="specialized_decode.ampere.mhc.mhc_post_pre",
    requires="norm_weight",
)
class CuteFused(_Layer):
    def __call__(
        self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, pre_mix: Tensor
    ) -> Results:
        step = locate("mhc_post_pre", _CUTE)
        new, post, comb, layer_input, pre, _ = _overlapped(
            step, x, streams, post[..., None], comb, *self.arguments, pre_mix, **self.norm
        )
        return new, layer_input, post.squeeze(-1), comb, pre


@_cute(
    name="vllm/mhc-cute-mixes", path="specialized_decode.ampere.mhc.mhc_coefficients", only="mixes"
)
def cute_mixes(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Any:
    step = locate("mhc_coefficients", _CUTE)
    return _overlapped(step, None, streams, None, None, fn, scale, base, norm_eps, *CONSTANTS)


@_v41(name="vllm/mhc-collapse", path="hc_collapse_triton")
def collapse(streams: Tensor, pre_mix: Tensor) -> Any:
    return locate("hc_collapse_triton", TRITON)(streams, pre_mix)


@_v41(
    name="vllm/mhc-post-collapse",
    path="mhc_post_collapse_rms_norm_triton, of gfx950's mhc_pre_delayed_overlap",
    requires="norm_weight",
)
def post_and_collapse(
    x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, pre_mix: Tensor, norm_weight: Tensor,
    norm_eps: float,
) -> Any:  # fmt: skip
    step = locate("mhc_post_collapse_rms_norm_triton", TRITON)
    return step(streams, x, post[..., None], comb, pre_mix, norm_weight, norm_eps)


@_v41(name="vllm/mhc-delayed-torch", path="mhc_pre_delayed_torch", precision="float32")
def pre_in_torch(
    streams: Tensor, pre_mix: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float
) -> Results:
    step = locate("mhc_pre_delayed_torch", TORCH)
    post, comb, layer_input, pre = step(streams, fn, scale, base, norm_eps, *CONSTANTS, pre_mix)
    return layer_input, post.squeeze(-1), comb, pre
