"""vLLM's two routers for DeepSeek-V4: the CUDA operator, and the Triton kernel."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.vllm import RELEASE, triton_router
from pytest_dsv4.adapters.vllm.library import operator
from pytest_dsv4.adapters.vllm.triton_router import load_dsv4_topk
from pytest_dsv4.core.declaring import target

_vllm_router = functools.partial(
    target,
    "router",
    version=str(RELEASE),
    serves="default",
    contiguous=True,
    bias_dtypes="float32",
    id_dtypes="int32",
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
    index_dtypes="int32",  # the table's type, to which its caller casts the tokens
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
        takes_mask = "is_padding" in str(route.default._schema)
        mask = [self.is_padding] * takes_mask
        steering = bias if hash_table is None else None  # a layer has one or the other
        route(weights, ids, sources, logits, True, scale, steering, token_ids, hash_table, *mask)
        return weights, ids


@_vllm_router(
    name="vllm/router-triton",
    path="fused_moe.router.dsv4_topk",
    experts=(256, 384),
    top_k=6,
    dtypes="float32",
    features=["live_rows"] * RELEASE.is_after("0.32.0"),
    simulated=None if torch.cuda.is_available() else "vLLM's platform was CUDA",
)
class Triton(_WithPaddingMask):
    def __call__(self, logits: Tensor, bias: Tensor, scale: float) -> Any:
        mask = {} if self.is_padding is None else {"is_padding": self.is_padding}
        return load_dsv4_topk()(logits, bias, torch.int32, scale, **mask)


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
