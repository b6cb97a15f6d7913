"""SGLang's top-k kernels for DeepSeek-V4, and its torch fallbacks."""

from __future__ import annotations

import functools
import os

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import RELEASE
from pytest_dsv4.core.declaring import target

_LAYERS = "sglang.srt.layers.attention"
_KERNELS = ("sglang.kernels.ops.attention.dsv4.topk", "sglang.jit_kernel.dsv4.topk")
_sglang_target = functools.partial(target, "topk", version=str(RELEASE))


@_sglang_target(
    name="sglang/v1",
    path="dsv4.topk.topk_transform_paged",
    devices="cuda",
    dtypes="float32",
    k=(512, 1024),
    requires="page_table",
)
def v1(scores: Tensor, lengths: Tensor, out: Tensor, page_table: Tensor, page_size: int) -> None:
    locate("topk_transform_paged", *_KERNELS)(scores, lengths, page_table, out, page_size)


# v2 documents that lengths are not negative. Its mode is compiled in, once for each process.
_v2_target = functools.partial(_sglang_target, devices="cuda", alignment=16, negative_lengths=False)
_MODE = f"SGLANG_TOPK_V2_MODE={os.environ.get('SGLANG_TOPK_V2_MODE', '(default)')}"


@_v2_target(
    name="sglang/v2",
    path=f"dsv4.topk.topk_transform_paged_v2, {_MODE}",
    dtypes="float32",
    # Documented: its path for long rows fills the up to three scores after a row with NaN.
    clobbers=["scores"] * RELEASE.is_after("0.5.23"),
)
class V2:
    """The plan is made before each replay, into the buffer that the graph reads."""

    def __init__(self) -> None:
        self._plan: Tensor | None = None

    def plan(self, lengths: Tensor) -> None:
        plan = locate("plan_topk_v2", *_KERNELS)(lengths)
        self._plan = plan if self._plan is None else self._plan.copy_(plan)

    def __call__(
        self,
        scores: Tensor,
        lengths: Tensor,
        out: Tensor,
        page_table: Tensor | None,
        page_size: int | None,
    ) -> None:
        locate("topk_transform_paged_v2", *_KERNELS)(
            scores, lengths, page_table, out, page_size or 1, self._plan
        )


@_v2_target(
    name="sglang/v2-ragged",
    path=f"dsv4.topk.topk_transform_ragged_v2, {_MODE}",
    dtypes="float32",
    clobbers="scores",  # documented: up to three scores before each window
)
def v2_ragged(scores: Tensor, lengths: Tensor, out: Tensor, row_starts: Tensor | None) -> None:
    offsets = torch.zeros_like(lengths)
    locate("topk_transform_ragged_v2", *_KERNELS)(
        scores, lengths, out_offsets=offsets, out_indices=out, row_starts=row_starts
    )


@_sglang_target(
    name="sglang/torch-paged",
    path="dsv4.indexer.topk_transform_pytorch_vectorized",
    requires="page_table",
)
class TorchPaged:
    def __init__(self) -> None:
        self._select = locate("topk_transform_pytorch_vectorized", f"{_LAYERS}.dsv4.indexer")

    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, page_table: Tensor, page_size: int
    ) -> None:
        self._select(scores, lengths, page_table, out, page_size)


@_sglang_target(name="sglang/torch-ragged", path="DSATopKBackend.TORCH.topk_func")
class TorchRagged:
    def __init__(self) -> None:
        self._backend = locate("DSATopKBackend", f"{_LAYERS}.dsa.dsa_topk_backend").TORCH

    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, k: int, row_starts: Tensor | None
    ) -> None:
        out.copy_(self._backend.topk_func(scores, lengths, k, row_starts))
