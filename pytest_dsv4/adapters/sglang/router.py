"""SGLang's two routers: the Triton kernel, and the CUDA one with a warp for each row."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import RELEASE
from pytest_dsv4.adapters.sglang.architecture import dispatching_as
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError

_GATE = ("sglang.kernels.ops.moe.moe_fused_gate", "sglang.jit_kernel.moe_fused_gate")
_WARP = "sglang.kernels.ops.moe.moe_route_warp"
_OPTIONS = {"live_rows": "num_token_non_padded", "packed": "packed_out"}
_V41 = {"sqrtsoftplus_log1p": True, "renormalize_epsilon": 1e-20}
_BEFORE_V41 = "0.5.20"
_SERVES_V41 = RELEASE.is_after(_BEFORE_V41)

Routed = tuple[Tensor, Tensor]


def _route(function: Any, *arguments: object, scale: float, **options: object) -> Routed:
    given = {_OPTIONS.get(name, name): v for name, v in options.items() if v is not None}
    weights, ids = function(
        *arguments,
        renormalize=True,
        routed_scaling_factor=scale,
        apply_routed_scaling_factor_on_output=True,
        **{"scoring_func": "sqrtsoftplus", **given},
    )
    return weights, ids


@functools.cache
def _gate() -> Any:
    return locate("moe_fused_gate", *_GATE)


@contextlib.contextmanager
def _on_the_triton_path() -> Iterator[None]:
    """Where there is a warp router, the gate prefers it."""
    warp = getattr(sys.modules[_gate().__module__], "moe_route_warp", None)
    with contextlib.ExitStack() as patches:
        if warp:
            patches.enter_context(mock.patch.object(warp, "covered", return_value=False))
        yield


_sglang_router = functools.partial(
    target, "router", version=str(RELEASE), ties="lowest", repeatable=True
)
_triton_router = functools.partial(
    _sglang_router,
    features=[*_OPTIONS] * _SERVES_V41,
    views=["row-stride", "column-stride", "packed-stride"] + ["bias-stride"] * _SERVES_V41,
    produced_bias=True,  # SGLang casts or fills the bias just before the router
)


@_triton_router(name="sglang/router-triton", path="moe_fused_gate, on its Triton kernel")
class Triton:
    options: tuple[tuple[str, object], ...] = ()

    def __call__(
        self,
        logits: Tensor,
        bias: Tensor,
        top_k: int,
        scale: float,
        live_rows: Tensor | None,
        packed: Tensor | None,
    ) -> Routed:
        options = dict(self.options, live_rows=live_rows, packed=packed)
        with _on_the_triton_path():
            return _route(_gate(), logits, bias, top_k, scale=scale, **options)


@_triton_router(
    name="sglang/router-triton-log1p",
    path="moe_fused_gate, on its Triton kernel, with the options of V4.1",
    unavailable=RELEASE.lacks("sqrtsoftplus_log1p", _BEFORE_V41),
)
class TritonLog1p(Triton):
    options = tuple(_V41.items())


@_sglang_router(
    name="sglang/router-warp",
    path="moe_route_warp",
    devices="cuda",
    experts=(128, 256, 384),
    views="row-stride",
    alignment=32,
    produced_bias=True,
    unavailable=RELEASE.lacks("warp router", "0.5.23"),
)
def warp(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    live_rows: Tensor | None,
    packed: Tensor | None,
) -> Routed:
    if not locate("covered", _WARP)(logits.dtype, len(bias), top_k, "sqrtsoftplus"):
        raise AdapterError("SGLang would not send this shape to its warp router on this GPU")
    route = locate("moe_route_warp", _WARP)
    return _route(route, logits, bias, top_k, scale=scale, live_rows=live_rows, packed=packed)


@target(
    "launch",
    name="sglang/router-triton",
    version=str(RELEASE),
    path="moe_fused_gate, on its Triton kernel",
    pdl_from_sm90=True,
    sm103_exemption=_SERVES_V41,
)
def launch(arch: int, logits: Tensor, bias: Tensor, top_k: int, scoring: str) -> None:
    with _on_the_triton_path(), dispatching_as(arch, sys.modules[_gate().__module__]):
        _route(_gate(), logits, bias, top_k, scale=1.5, scoring_func=scoring)
