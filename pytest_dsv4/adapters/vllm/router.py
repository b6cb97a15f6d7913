"""vLLM's routers for DeepSeek-V4: the CUDA operator, the Triton kernel, and the layer around it."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, triton_router
from pytest_dsv4.adapters.vllm.library import operator
from pytest_dsv4.adapters.vllm.triton_router import load_dsv4_topk
from pytest_dsv4.core.declaring import target

_LAYER = "vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router"

_vllm_router = functools.partial(
    target,
    "router",
    version=str(RELEASE),
    serves="default",
    contiguous=True,
    bias_dtypes="float32",
    ties="lowest",
    repeatable=True,
)


class _WithPaddingMask:
    """vLLM's runner writes a mask before each replay, where others write a count."""

    is_padding: Tensor | None = None

    def plan(self, logits: Tensor, live_rows: Tensor | None) -> None:
        if live_rows is not None:
            mask = torch.arange(len(logits), device=logits.device) >= live_rows
            self.is_padding = mask if self.is_padding is None else self.is_padding.copy_(mask)


@_vllm_router(
    name="vllm/router-cuda",
    path="torch.ops._moe_C.topk_softplus_sqrt",
    devices="cuda",
    experts=(128, 256, 384),
    features=["hash_table"] + ["live_rows"] * RELEASE.is_after("0.26.0"),
    hardened="router.bfloat16",  # the gate gives float32
)
class Cuda(_WithPaddingMask):
    def __call__(
        self,
        logits: Tensor,
        bias: Tensor,
        top_k: int,
        scale: float,
        token_ids: Tensor | None,
        hash_table: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        route = operator("topk_softplus_sqrt", "_moe_C")
        weights = logits.new_empty((len(logits), top_k), dtype=torch.float32)
        ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        if hash_table is not None:  # as `fused_topk_bias` has it: int64 is for MegaMoE
            assert token_ids is not None
            ids = torch.empty_like(ids, dtype=hash_table.dtype)
            token_ids = token_ids.to(hash_table.dtype)
        takes_mask = "is_padding" in str(route.default._schema)
        mask = [self.is_padding] * takes_mask
        steering = bias if hash_table is None else None  # a layer has one or the other
        route(weights, ids, sources, logits, True, scale, steering, token_ids, hash_table, *mask)
        return weights, ids


_dsv4_router = functools.partial(
    _vllm_router, experts=(256, 384), top_k=6, dtypes="float32", id_dtypes="int32"
)


@_dsv4_router(
    name="vllm/router-triton",
    path="fused_moe.router.dsv4_topk",
    features=["live_rows"] * RELEASE.is_after("0.32.0"),
    simulated=None if torch.cuda.is_available() else "vLLM's platform was CUDA",
)
class Triton(_WithPaddingMask):
    def __call__(self, logits: Tensor, bias: Tensor, scale: float) -> Any:
        mask = {} if self.is_padding is None else {"is_padding": self.is_padding}
        return load_dsv4_topk()(logits, bias, torch.int32, scale, **mask)


@_dsv4_router(
    name="vllm/router-shared",
    path="FusedTopKBiasRouter, which appends the shared expert to dsv4_topk's result",
    serves="fallback",  # on ROCm, with VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS
    devices="cpu",
    requires="shared_experts",
    simulated="vLLM's platform was one that has dsv4_topk",
)
def shared(logits: Tensor, bias: Tensor, top_k: int, scale: float, shared_experts: int) -> Any:
    """It takes no `live_rows`: with AITER's experts the layer does not promise to mask padding."""
    layer = locate("FusedTopKBiasRouter", _LAYER)(
        top_k,
        len(bias),
        bias,
        routed_scaling_factor=scale,
        scoring_func="sqrtsoftplus",
        num_fused_shared_experts=shared_experts,
    )
    kernel = load_dsv4_topk()
    locate("can_use_dsv4_topk", _LAYER)  # or `mock` would raise, and vLLM be blamed
    with mock.patch.multiple(_LAYER, dsv4_topk=kernel, can_use_dsv4_topk=lambda *_: True):
        return layer._compute_routing(logits, logits, None)


@target(
    "launch",
    name="vllm/router-triton",
    version=str(RELEASE),
    path="fused_moe.router.dsv4_topk, with CudaPlatform.is_arch_support_pdl",
    serves="default",
    experts=(256, 384),
    top_k=6,
    pdl_from_sm90=True,
)
def launch(arch: int, logits: Tensor, bias: Tensor) -> None:
    with triton_router.dispatching_as(arch):
        load_dsv4_topk()(logits, bias, torch.int32, 1.5)
