"""The routers of V4's first layers, which look a token's experts up in a table."""

from __future__ import annotations

import functools

from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS
from pytest_dsv4.adapters.sglang.router import Routed, default_router

_hash_router = functools.partial(default_router, index_dtypes="int64")


class _Hashed:
    """The token ids are int64 and the table int32, as SGLang loads it."""

    function: tuple[str, ...]

    def __init__(self) -> None:
        self._table: Tensor | None = None

    def plan(self, hash_table: Tensor) -> None:
        self._table = hash_table.int() if self._table is None else self._table.copy_(hash_table)

    def __call__(self, logits: Tensor, token_ids: Tensor, scale: float) -> Routed:
        weights, ids = locate(*self.function)(
            router_logits=logits,
            input_ids=token_ids,
            tid2eid=self._table,
            num_fused_shared_experts=0,
            routed_scaling_factor=scale,
            scoring_func="sqrtsoftplus",
        )
        return weights * scale, ids  # the layer scales them, and the kernel does not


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
    function = ("hash_topk", "sglang.kernels.ops.moe.dsv4", f"{OPS}.dsv4.moe")


@_hash_router(name="sglang/router-hash-triton", path="hash_topk_triton")
class Triton(_Hashed):
    function = ("hash_topk_triton", "sglang.kernels.ops.moe.triton_hash_topk")
