"""Faults in finding a row, and in naming what was picked."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.topk.build import control, replacing
from pytest_dsv4.reference.topk import kernels


@control("width-as-stride", "strides")
def width_as_stride(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    dense = scores.as_strided(scores.shape, (scores.shape[1], 1))
    kernels.select_per_row(dense, lengths, out, max_seq_len)


@control("assumes-aligned-rows", "strides")
@replacing("row_scores")
@triton.jit
def assumes_aligned_rows(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return kernels.row_scores(scores, starts, row, stride // 4 * 4)


@control("offset-wraps", "huge-offsets", "wrong", "crash")
@replacing("row_scores")
@triton.jit
def offset_wraps(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return kernels.row_scores(scores + row * stride, starts, row, 0)


@control("ignores-row-starts", "row-starts")
@replacing("row_scores")
@triton.jit
def ignores_row_starts(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return kernels.row_scores(scores, None, row, stride)


@control("absolute-indices", "row-starts")
def absolute_indices(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    out: torch.Tensor,
    max_seq_len: int,
    row_starts: torch.Tensor | None,
) -> None:
    kernels.select_per_row(scores, lengths, out, max_seq_len, row_starts)
    if row_starts is not None:
        out.copy_(torch.where(out < 0, out, out + row_starts[:, None]))


@control("ignores-page-table", "page-table")
@replacing("translate")
@triton.jit
def ignores_page_table(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    return index


@control("first-rows-page-table", "page-table")
@replacing("translate")
@triton.jit
def first_rows_page_table(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    return kernels.translate(index, mask, row * 0, table, pages, page_size)


@control("16-bit-indices", "wide-rows")
@replacing("translate")
@triton.jit
def sixteen_bit_indices(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    return kernels.translate(index & 0xFFFF, mask, row, table, pages, page_size)


@control("writes-one-too-far", "writes-only-out", "stray-write")
def writes_one_too_far(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    """Fills k + 1 slots of each row with -1 first. Only the last row's extra slot stays."""
    out.as_strided((out.numel() + 1,), (1,)).fill_(-1)
    kernels.select_per_row(scores, lengths, out, max_seq_len)


def mask_in_place(scores: torch.Tensor, lengths: torch.Tensor) -> None:
    columns = torch.arange(scores.shape[1], device=scores.device)
    scores.masked_fill_(columns >= lengths[:, None], -torch.inf)


@control("masks-its-input", "writes-only-out", "stray-write")
def masks_its_input(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    mask_in_place(scores, lengths)
    kernels.select_per_row(scores, lengths, out, max_seq_len)
