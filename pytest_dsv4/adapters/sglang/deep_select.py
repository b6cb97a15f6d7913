"""DeepSelect, the top-k of V4.1's indexer: on fp32 scores for SM90, and on bf16 for SM100."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.topk import NO_NAN_OR_MASK, topk_target

_MODULE = f"{OPS}.deep_select"
_deep_select_target = functools.partial(
    topk_target,
    alignment=128,  # it refuses any other row stride
    hardened=NO_NAN_OR_MASK,
    devices="cuda",
    unavailable=SINCE_1_0_1 or only_on(9, 10),
)
_paged_target = functools.partial(
    _deep_select_target,
    path="deep_select.topk_page_transform",
    requires="page_table",
    page_sizes=(64, 128, 1, 16, 256),  # SM90's and SM100's, then other powers of two
)


@_paged_target(name="sglang/deep-select", dtypes="float32")
class Paged:
    def __call__(
        self,
        scores: Tensor,
        lengths: Tensor,
        out: Tensor,
        k: int,
        page_table: Tensor,
        page_size: int,
    ) -> None:
        locate("topk_page_transform", _MODULE)(
            scores, k, page_table=page_table, page_size=page_size, end=lengths, output_idx=out
        )


@_paged_target(name="sglang/deep-select-bf16", dtypes="bfloat16")
class PagedBf16(Paged):
    pass


@_deep_select_target(name="sglang/deep-select-ragged", path="deep_select.topk", dtypes="bfloat16")
def ragged(scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
    offsets = torch.zeros_like(lengths)
    locate("topk", _MODULE)(
        scores, k, end=lengths, output_idx=out, output_idx_offset=offsets, idx_oob_fill_value=-1
    )
