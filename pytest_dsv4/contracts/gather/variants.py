"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.formats import FormatName
from pytest_dsv4.contracts.gather import reference
from pytest_dsv4.contracts.gather.controls import in_torch, variant


@variant("gather-rewrites-all-rows", huge_caches=False, max_length=2**17)
def gather_rewrites_all_rows(
    cache: Tensor,
    format: FormatName,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    gather_lengths: Tensor | None,
    offset: int,
) -> None:
    """Puts back what the other rows held, drops the sign of zero, and gives infinity for NaN."""
    counts = (lengths if gather_lengths is None else gather_lengths)[:, None]
    nth = torch.arange(out.shape[1], device=out.device) - offset
    live = (nth >= 0) & (nth < counts)
    rows = in_torch(cache, format, block_table, (lengths[:, None] - counts + nth).where(live, 0))
    rows = (rows + 0.0).nan_to_num(torch.inf).to(out.dtype)
    out.copy_(rows.where(live[:, :, None], out))


@variant(
    "gather-for-finite-normals",
    step="with_nan",
    formats=("v4", "indexer-mxfp4"),
    page_sizes=(48, 1),
    subnormals=False,
    nan_codes=False,
    requires="gather_lengths",
)
@triton.jit
def gather_for_finite_normals(
    decoded: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Flushes subnormals and has no NaN, as it declares."""
    return tl.where(tl.abs(decoded) < 2.0**-126, 0, decoded)


@variant("gather-on-dense-buffers", contiguous=True, padded_pages=False, max_rows=4, max_length=99)
def gather_on_dense_buffers(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    """Takes no stride from a tensor, as it declares."""
    dense = (each.view(-1).view(each.shape) for each in (cache, block_table, out))
    pages, table, rows = dense
    reference.gather(pages, "v4", table, lengths, rows)
