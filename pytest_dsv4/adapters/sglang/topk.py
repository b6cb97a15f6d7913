"""SGLang's own top-k kernels for DeepSeek-V4."""

from __future__ import annotations

import functools
import os

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

_KERNELS = (f"{OPS}.dsv4.topk", "sglang.jit_kernel.dsv4.topk")
_PAGE_SIZE = 64

# Only padding requests can have NaN scores, and their rows are shorter than k.
NO_NAN = ("topk.nan-scores",)
NO_NAN_OR_MASK = (*NO_NAN, "topk.masked-scores")
"""For code that V4.1's candidate layers do not call."""

topk_target = functools.partial(
    target, "topk", version=str(RELEASE), serves="default", hardened=NO_NAN
)


@topk_target(
    name="sglang/v1",
    path="dsv4.topk.topk_transform_paged",
    devices="cuda",
    dtypes="float32",
    k=(512, 1024),
    requires="page_table",
    hardened=NO_NAN_OR_MASK,
)
def v1(scores: Tensor, lengths: Tensor, out: Tensor, page_table: Tensor, page_size: int) -> None:
    locate("topk_transform_paged", *_KERNELS)(scores, lengths, page_table, out, page_size)


# v2 documents that lengths are not negative. Its mode is compiled in, once for each process.
_v2_target = functools.partial(
    topk_target, devices="cuda", dtypes="float32", alignment=16, negative_lengths=False
)
_MODE = f"SGLANG_TOPK_V2_MODE={os.environ.get('SGLANG_TOPK_V2_MODE', '(default)')}"
_paged_target = functools.partial(
    _v2_target,
    # Documented: its path for long rows fills the up to three scores after a row with NaN.
    clobbers=["scores"] * RELEASE.is_after("0.5.23"),
)
_prefill_target = functools.partial(
    _paged_target, unavailable=RELEASE.lacks("second output of top-k v2", "0.5.19")
)


class _Planned:
    """The plan is made before each replay, into the buffer that the graph reads."""

    def __init__(self) -> None:
        self._plan: Tensor | None = None

    def plan(self, lengths: Tensor) -> None:
        plan = locate("plan_topk_v2", *_KERNELS)(lengths)
        self._plan = plan if self._plan is None else self._plan.copy_(plan)

    def select(
        self,
        scores: Tensor,
        lengths: Tensor,
        table: Tensor | None,
        out: Tensor,
        page_size: int,
        *raw: Tensor,
    ) -> None:
        locate("topk_transform_paged_v2", *_KERNELS)(
            scores, lengths, table, out, page_size, self._plan, *raw
        )


@_paged_target(name="sglang/v2", path=f"dsv4.topk.topk_transform_paged_v2, {_MODE}")
class V2(_Planned):
    def __call__(
        self,
        scores: Tensor,
        lengths: Tensor,
        out: Tensor,
        page_table: Tensor | None,
        page_size: int | None,
    ) -> None:
        self.select(scores, lengths, page_table, out, page_size or 1)


@_prefill_target(
    name="sglang/v2-prefill",
    path=f"dsv4.topk.topk_transform_paged_v2 with both outputs: the slots, {_MODE}",
    requires="page_table",
)
class V2Prefill(_Planned):
    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, page_table: Tensor, page_size: int
    ) -> None:
        self.select(scores, lengths, page_table, out, page_size, torch.empty_like(out))


@_prefill_target(
    name="sglang/v2-prefill-raw",
    path=f"dsv4.topk.topk_transform_paged_v2 with both outputs: the positions, {_MODE}",
)
class V2PrefillRaw(_Planned):
    def __call__(self, scores: Tensor, lengths: Tensor, out: Tensor) -> None:
        # Past every row's end, so that no slot passes for a position.
        pages = scores.shape[1] // _PAGE_SIZE + 1
        table = lengths.new_full((len(scores), pages), pages)
        self.select(scores, lengths, table, torch.empty_like(out), _PAGE_SIZE, out)


@_v2_target(
    name="sglang/v2-ragged",
    path=f"dsv4.topk.topk_transform_ragged_v2, {_MODE}",
    clobbers="scores",  # documented: up to three scores before each window
)
def v2_ragged(scores: Tensor, lengths: Tensor, out: Tensor, row_starts: Tensor | None) -> None:
    """Each row has an offset, as its request has among a prefill's keys."""
    offsets = 1001 * torch.arange(1, len(out) + 1, dtype=torch.int32, device=out.device)
    locate("topk_transform_ragged_v2", *_KERNELS)(
        scores, lengths, out_offsets=offsets, out_indices=out, row_starts=row_starts
    )
    # An index below its offset wraps round to one out of range, and never to -1.
    out.copy_(out.where(out < 0, (out - offsets[:, None]) % 2**30))


@topk_target(
    name="sglang/sparse-bf16",
    path="dsv4.topk.topk_transform_sparse",
    devices="cuda",
    requires="page_table",
    page_sizes=8,  # its table lists candidate blocks
    # It refuses any other scores.
    dtypes="bfloat16",
    max_width=16384,
    alignment=16,
    nan_scores=False,  # documented
    unavailable=SINCE_1_0_1,
)
def sparse_bf16(scores: Tensor, lengths: Tensor, out: Tensor, page_table: Tensor) -> None:
    locate("topk_transform_sparse", *_KERNELS)(scores, lengths, page_table, out)
