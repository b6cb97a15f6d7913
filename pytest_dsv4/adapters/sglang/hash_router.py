"""The routers of V4's first layers, which look a token's experts up in a table."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS
from pytest_dsv4.adapters.sglang.router import Routed, default_router

_JIT = ("sglang.kernels.ops.moe.dsv4", f"{OPS}.dsv4.moe")
_hash_router = functools.partial(
    default_router, index_dtypes="int64", table_dtypes=("int32", "int64")
)


class _Hashed:
    """As `HashTopK` calls it: int64 token ids, an int32 table, and padding masked afterwards."""

    function: tuple[str, ...]

    def __init__(self) -> None:
        self._table: Tensor | None = None

    def plan(self, hash_table: Tensor) -> None:
        self._table = hash_table.int() if self._table is None else self._table.copy_(hash_table)

    def __call__(
        self,
        logits: Tensor,
        input_ids: Tensor,
        scale: float,
        live_rows: Tensor | None,
        shared_experts: int,
    ) -> Routed:
        weights, ids = locate(*self.function)(
            router_logits=logits,
            input_ids=input_ids,
            tid2eid=self._table,
            num_fused_shared_experts=shared_experts,
            routed_scaling_factor=scale,
            scoring_func="sqrtsoftplus",
        )
        weights = weights * scale  # the layer scales them, and the kernel does not
        if live_rows is not None and len(logits):
            padding = torch.arange(len(logits), device=logits.device)[:, None] >= live_rows
            self.mask(weights, ids, live_rows, padding)
        return weights, ids

    def mask(self, weights: Tensor, ids: Tensor, live_rows: Tensor, padding: Tensor) -> None:
        """SGLang masks the one that its expert kernels heed. The other is filled in here."""
        raise NotImplementedError


@_hash_router(
    name="sglang/router-hash",
    path="hash_topk",
    devices="cuda",
    # It refuses any other logits.
    dtypes="float32",
    bias_dtypes="float32",
    contiguous=True,
)
class Cuda(_Hashed):
    function = ("hash_topk", *_JIT)

    def mask(self, weights: Tensor, ids: Tensor, live_rows: Tensor, padding: Tensor) -> None:
        locate("mask_topk_ids", *_JIT)(ids, live_rows)
        weights.masked_fill_(padding, 0)


@_hash_router(name="sglang/router-hash-triton", path="hash_topk_triton")
class Triton(_Hashed):
    function = ("hash_topk_triton", "sglang.kernels.ops.moe.triton_hash_topk")

    def mask(self, weights: Tensor, ids: Tensor, live_rows: Tensor, padding: Tensor) -> None:
        fill = locate("_fill_padded_rows", "sglang.kernels.ops.moe.fill_padded_rows")
        fill(weights, live_rows, 0.0)
        ids.masked_fill_(padding, -1)
