"""SGLang's mHC for V4: the TileLang kernels, the head, and the torch forms."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from typing import Any
from unittest import mock

from torch import Tensor

from pytest_dsv4.adapters.hyper_connections import CONSTANTS, NARROW
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

Results = tuple[Tensor, ...]

MHC = "sglang.kernels.ops.layernorm.mhc"

sglang_mhc = functools.partial(
    target,
    "mhc",
    version=str(RELEASE),
    serves="default",
    unavailable=SINCE_1_0_1,
    repeatable=True,
    hidden=(*NARROW, 4096, 5120, 7168),
)
_v4 = functools.partial(sglang_mhc, hidden=(*NARROW, 4096, 7168))
_ALONE = "it ran on one rank, with no symmetric memory"
# SGLang says nothing when it leaves its default path for want of this package.
_NO_DEEP_GEMM = ", and with no deep_gemm, so TileLang projected" * (
    importlib.util.find_spec("deep_gemm") is None
)
_tilelang = functools.partial(
    _v4, devices="cuda", requires="norm_weight", simulated=_ALONE + _NO_DEEP_GEMM
)


def _on_one_rank(step: Any, *arguments: object, **options: object) -> Any:
    """Outside a server there is no process group to ask about memory, or about the context."""
    with mock.patch.multiple(
        sys.modules[step.__module__],
        get_parallel=mock.Mock(),
        is_allocation_symmetric=lambda: False,
        use_symmetric_memory=lambda group, disabled: contextlib.nullcontext(),
        is_dsa_prefill_cp_interleave=lambda: False,
    ):
        return step(*arguments, **options)


@_tilelang(name="sglang/mhc-pre", path="mhc_pre")
def pre_step(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor, norm_eps: float
) -> Results:
    arguments = (streams, fn, scale, base, norm_eps, *CONSTANTS)
    post, comb, layer_input = _on_one_rank(
        locate("mhc_pre", MHC), *arguments, norm_weight=norm_weight, norm_eps=norm_eps
    )
    return layer_input, post.squeeze(-1), comb


@sglang_mhc(name="sglang/mhc-post", path="mhc_post", devices="cuda", simulated=_ALONE)
def post_step(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Any:
    return _on_one_rank(locate("mhc_post", MHC), x, streams, post, comb)


@_tilelang(name="sglang/mhc-fused", path="mhc_fused_post_pre")
def fused_step(
    x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, fn: Tensor, scale: Tensor,
    base: Tensor, norm_weight: Tensor, norm_eps: float,
) -> Results:  # fmt: skip
    arguments = (x, streams, post[..., None], comb, fn, scale, base, norm_eps, *CONSTANTS)
    new, post, comb, layer_input = _on_one_rank(
        locate("mhc_fused_post_pre", MHC), *arguments, norm_weight=norm_weight, norm_eps=norm_eps
    )
    return new, layer_input, post.squeeze(-1), comb


@sglang_mhc(name="sglang/mhc-broadcast", path="hc_broadcast", devices="cuda")
def broadcast(embedding: Tensor) -> Any:
    return locate("hc_broadcast", MHC)(embedding, 4)


@_v4(name="sglang/mhc-head", path="fused_hc_head", only="layer_input", precision="float32")
def head(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Any:
    collapse = locate("fused_hc_head", f"{MHC}_head")
    return collapse(streams, fn[:4], scale[:1], base[:4], norm_eps=norm_eps, hc_eps=1e-6)


# Models that have mHC in common with V4 fall to these where there is no TileLang.
_torch = functools.partial(_v4, serves="other-model")


@_torch(name="sglang/mhc-pre-torch", path="_mhc_pre_torch", precision="float32")
def pre_in_torch(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float
) -> Results:
    step = locate("_mhc_pre_torch", MHC)
    post, comb, layer_input = step(streams, fn, scale, base, norm_eps, *CONSTANTS)
    return layer_input, post.squeeze(-1), comb


@_torch(name="sglang/mhc-post-torch", path="_mhc_post_torch")
def post_in_torch(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Any:
    return locate("_mhc_post_torch", MHC)(x, streams, post[..., None], comb)
