"""The reference gather: each program decodes a tile of one request's tokens.

Each step is a function of its own, so that a control can replace it.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import stored
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.stored import load_record, locate
from pytest_dsv4.core.declaring import target

TILE = tl.constexpr(16)


@triton.jit
def first_token(length: tl.tensor, count: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return length - count


@triton.jit
def page_of(table: tl.tensor, entry: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(table + entry, live, 0)


@triton.jit
def with_nan(
    decoded: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """`load_record` gives a number for a small float's NaN."""
    live = live & (column < FORMAT.quantised)
    is_nan = tl.zeros(live.shape, tl.int1)
    if not FORMAT.is_fp4:
        codes = tl.load(values + column, live, 0)
        is_nan = (codes & 127) == 127 if FORMAT.element.has_minus_zero else codes == 128
    if FORMAT.scale == "e4m3":
        is_nan = stored.load_scales(scales, column // FORMAT.group, live, FORMAT).abs() > 448
    return tl.where(is_nan, float("nan"), decoded.to(tl.float32))


@triton.jit
def store_rows(
    out: tl.tensor, start: tl.tensor, at: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> None:
    tl.store(out + start + at, rows.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["page_size", "page_stride", "table_stride", "offset"])
def _gather(
    cache: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    page_size: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    out_stride: tl.tensor,
    offset: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    request = tl.program_id(1).to(tl.int64)
    count = tl.load(counts + request)
    if tl.program_id(0) * TILE < count:
        nth = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
        column, live = tl.arange(0, FORMAT.width)[None, :], nth < count
        token = first_token(tl.load(lengths + request), count, page_size) + nth
        page = page_of(table + request * table_stride, token // page_size, live)
        values, scales = locate(page, token % page_size, page_size, page_stride, FORMAT)
        rows = load_record(cache + values, cache + scales, column, live, FORMAT)
        rows = with_nan(rows, cache + values, cache + scales, column, live, FORMAT)
        store_rows(out, request * out_stride, (offset + nth) * FORMAT.width + column, rows, live)


@target("gather", name="reference/gather")
def gather(
    cache: Tensor,
    format: FormatName,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    gather_lengths: Tensor | None = None,
    offset: int = 0,
) -> None:
    if out.numel():
        counts = lengths if gather_lengths is None else gather_lengths
        strides = (cache.stride(0), block_table.stride(0), out.stride(0))
        _gather[triton.cdiv(out.shape[1], TILE.value), len(out)](
            *(cache, block_table, lengths, counts, out, cache.shape[1], *strides, offset),
            FORMAT=FORMATS[format],
            num_warps=8,
        )
