"""Faults in finding a slot, a token or a row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.attention.build import control, replacing
from pytest_dsv4.reference.attention import kernels


@control("scales-follow-each-slot", "paged-cache")
@replacing("locate")
@triton.jit
def scales_follow_each_slot(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    data = slots // page_size * page_stride + slots % page_size * 584
    return data, data + kernels.DATA_BYTES


@control("scales-of-the-pages-first-slot", "paged-cache")
@replacing("locate")
@triton.jit
def scales_of_the_pages_first_slot(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    data, scales = kernels.locate(slots, page_size, page_stride)
    return data, scales - slots % page_size * 8


@control("ignores-the-page-stride", "page-stride")
@replacing("locate")
@triton.jit
def ignores_the_page_stride(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return kernels.locate(slots, page_size, page_size * 584)


@control("assumes-dense-queries", "strides")
def assumes_dense_queries(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    return kernels.attend(q.as_strided(q.shape, (q[0].numel(), 512, 1)), kv, indices, scale)


@control("attends-64-tokens", "many-tokens")
def attends_64_tokens(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    out = torch.full_like(q, 1)  # what an earlier layer left there
    out[:64] = kernels.attend(q[:64], kv, indices[:64], scale)
    return out


@control("reshapes-no-tokens", "no-tokens", "exception")
def reshapes_no_tokens(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    return kernels.attend(q, kv, indices.reshape(len(q), -1), scale)
