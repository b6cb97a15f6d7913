"""vLLM's mHC for V4: the TileLang kernels, and the Triton and torch forms that ROCm falls to."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from pytest_dsv4.adapters.hyper_connections import CONSTANTS, NARROW
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.core.declaring import target

Results = tuple[Tensor, ...]

TILELANG = "vllm.model_executor.kernels.mhc.tilelang"
TRITON = "vllm.model_executor.kernels.mhc.triton"
TORCH = "vllm.model_executor.kernels.mhc.torch"

vllm_mhc = functools.partial(
    target,
    "mhc",
    version=str(RELEASE),
    serves="default",
    repeatable=True,
    hidden=(*NARROW, 4096, 7168),
)
_tilelang = functools.partial(vllm_mhc, devices="cuda", unavailable=SINCE_0_35)
_normed = functools.partial(_tilelang, requires="norm_weight")  # as the model always calls it
_EVERY_WIDTH = (*NARROW, 4096, 5120, 7168)


@_normed(name="vllm/mhc-pre", path="mhc_pre_tilelang")
def pre_step(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor, norm_eps: float
) -> Results:
    post, comb, layer_input = locate("mhc_pre_tilelang", TILELANG)(
        streams, fn, scale, base, norm_eps, *CONSTANTS, norm_weight=norm_weight, norm_eps=norm_eps
    )
    return layer_input, post.squeeze(-1), comb


@_normed(name="vllm/mhc-first", path="mhc_pre_broadcast_tilelang")
class FirstLayer:
    def __init__(self, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> None:
        self.arguments = (fn, scale, base, norm_eps, *CONSTANTS)
        self.folded = fn.view(24, 4, -1).sum(1)  # as the model does once it has loaded

    def __call__(self, embedding: Tensor, norm_weight: Tensor, norm_eps: float) -> Results:
        new, post, comb, layer_input = locate("mhc_pre_broadcast_tilelang", TILELANG)(
            embedding,
            *self.arguments,
            norm_weight=norm_weight,
            norm_eps=norm_eps,
            fn_broadcast=self.folded,
        )
        return new, layer_input, post.squeeze(-1), comb


@_tilelang(name="vllm/mhc-post", path="mhc_post_tilelang", hidden=_EVERY_WIDTH)
def post_step(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Any:
    return locate("mhc_post_tilelang", TILELANG)(x, streams, post[..., None], comb)


class _Fused:
    function: str

    def __init__(
        self, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor, norm_eps: float
    ) -> None:
        self.arguments = (fn, scale, base, norm_eps, *CONSTANTS)
        self.norm = {"norm_weight": norm_weight, "norm_eps": norm_eps}

    def __call__(self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Results:
        new, post, comb, layer_input = locate(self.function, TILELANG)(
            x, streams, post[..., None], comb, *self.arguments, **self.norm
        )
        return new, layer_input, post.squeeze(-1), comb


@_normed(name="vllm/mhc-fused", path="mhc_fused_post_pre_tilelang")
class Fused(_Fused):
    function = "mhc_fused_post_pre_tilelang"


@_normed(
    name="vllm/mhc-fused-in-place",
    path="mhc_fused_post_pre_tilelang_reuse_residual",
    clobbers="streams",
)
class FusedInPlace(_Fused):
    function = "mhc_fused_post_pre_tilelang_reuse_residual"


@_tilelang(
    name="vllm/mhc-head",
    path="hc_head_fused_kernel_tilelang",
    only="layer_input",
    precision="float32",
)
def head(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Any:
    collapse = locate("hc_head_fused_kernel_tilelang", TILELANG)
    return collapse(streams, fn[:4], scale[:1], base[:4], norm_eps, 1e-6)


@vllm_mhc(
    name="vllm/mhc-head-triton",
    path="hc_head_triton",
    only="layer_input",
    precision="bfloat16",  # it stores the normalised streams before it projects them
    unavailable=RELEASE.lacks("mHC package", "0.27.0"),
)
def head_in_triton(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float
) -> Tensor:
    out = streams.new_empty(len(streams), streams.shape[2])
    collapse = locate("_hc_head_triton", TRITON)
    collapse(streams, fn[:4], scale[:1], base[:4], out, streams.shape[2], norm_eps, 1e-6, 4)
    return out


_torch = functools.partial(vllm_mhc, unavailable=RELEASE.lacks("mHC package", "0.27.0"))


@_torch(name="vllm/mhc-pre-torch", path="mhc_pre_torch", serves="fallback", precision="float32")
def pre_in_torch(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float
) -> Results:
    step = locate("mhc_pre_torch", TORCH)
    post, comb, layer_input = step(streams, fn, scale, base, norm_eps, *CONSTANTS)
    return layer_input, post.squeeze(-1), comb


@_torch(name="vllm/mhc-post-torch", path="mhc_post_torch", hidden=_EVERY_WIDTH)
def post_in_torch(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Any:
    return locate("mhc_post_torch", TORCH)(x, streams, post[..., None], comb)
