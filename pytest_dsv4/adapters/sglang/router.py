"""SGLang's routers by score: the Triton kernel, the CUDA one, and V4.1's torch code for images."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import RELEASE, SINCE_1_0_1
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


def _route(
    function: Any,
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    shared_experts: int = 0,
    **options: object,
) -> Routed:
    given = {_OPTIONS.get(name, name): v for name, v in options.items() if v is not None}
    weights, ids = function(
        logits,
        bias,
        top_k + shared_experts,
        num_fused_shared_experts=shared_experts,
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


default_router = functools.partial(
    target, "router", version=str(RELEASE), serves="default", id_dtypes="int32"
)
_sglang_router = functools.partial(default_router, ties="lowest", repeatable=True)
_triton_router = functools.partial(
    _sglang_router,
    features=["shared_experts"] + [*_OPTIONS] * _SERVES_V41,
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
        shared_experts: int | None = None,
    ) -> Routed:
        options = dict(self.options, live_rows=live_rows, packed=packed)
        with _on_the_triton_path():
            return _route(_gate(), logits, bias, top_k, scale, shared_experts or 0, **options)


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
    hardened="router.bfloat16",  # on CUDA the logits and the bias are fp32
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
    shared_experts: int,
) -> Routed:
    covered = locate("covered", _WARP)
    if not covered(logits.dtype, len(bias), top_k + shared_experts, "sqrtsoftplus", shared_experts):
        raise AdapterError("SGLang would not send this shape to its warp router on this GPU")
    route = locate("moe_route_warp", _WARP)
    return _route(
        route, logits, bias, top_k, scale, shared_experts, live_rows=live_rows, packed=packed
    )


@default_router(
    name="sglang/router-vision",
    path="vl_routing.vision_topk, on its torch branch, for tokens that are no image's",
    devices="cpu",  # on CUDA it calls the gate
    unavailable=SINCE_1_0_1,
)
def vision(logits: Tensor, bias: Tensor, top_k: int, scale: float, shared_experts: int) -> Routed:
    layout = locate("SharedExpertsConfig", "sglang.srt.configs.shared_experts")
    config = locate("TopKConfig", "sglang.srt.layers.moe.topk")(
        top_k + shared_experts,
        shared_experts=layout(num_fused_shared_experts=shared_experts),
        routed_scaling_factor=scale,
        apply_routed_scaling_factor_on_output=True,
    )
    layer = SimpleNamespace(
        layer_id=0,
        config=SimpleNamespace(image_token_id=1),
        gate=SimpleNamespace(e_score_correction_bias=bias, e_score_correction_bias_vl=-bias),
        topk=SimpleNamespace(topk_config=config, routing_inputs=lambda: (None, None)),
    )
    tokens = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
    routed = locate("vision_topk", "sglang.srt.multimodal.dsv41.vl_routing")(layer, logits, tokens)
    return routed.topk_weights, routed.topk_ids


@target(
    "launch",
    name="sglang/router-triton",
    version=str(RELEASE),
    path="moe_fused_gate, on its Triton kernel",
    serves="fallback",  # wherever there is PDL, the gate prefers the warp router
    pdl_from_sm90=True,
    sm103_exemption=_SERVES_V41,
)
def launch(arch: int, logits: Tensor, bias: Tensor, top_k: int, scoring: str) -> None:
    with _on_the_triton_path(), dispatching_as(arch, sys.modules[_gate().__module__]):
        _route(_gate(), logits, bias, top_k, 1.5, scoring_func=scoring)
