"""Between the gather's tensors, and the flat lists that engines' kernels take and fill.

A list has room for every row of `out`, so that its size is known on the host and in a graph.
"""

from __future__ import annotations

import torch
from torch import Tensor


def live_rows(lengths: Tensor, out: Tensor) -> Tensor:
    return torch.arange(out.shape[1], device=out.device) < lengths[:, None]


def slots_of(
    cache: Tensor, block_table: Tensor, lengths: Tensor, counts: Tensor, out: Tensor
) -> Tensor:
    """For each row of `out`, in int32. One that takes no token names the cache's last slot."""
    size, live = cache.shape[1], live_rows(counts, out)
    tokens = (lengths - counts)[:, None] + torch.arange(out.shape[1], device=out.device)
    slots = block_table.gather(1, tokens.where(live, 0) // size) * size + tokens % size
    return slots.where(live, len(cache) * size - 1).int()


def write_rows(rows: Tensor, written: Tensor, out: Tensor) -> None:
    out.copy_(rows.view(out.shape).to(out.dtype).where(written[:, :, None], out))


def places_when_packed(lengths: Tensor, out: Tensor) -> Tensor:
    """For each row of `out`, its place in a list that has all the live rows first."""
    live = live_rows(lengths, out).flatten()
    places = (live.cumsum(0) - 1).where(live, live.sum() + (~live).cumsum(0) - 1)
    return places.view(out.shape[:2])


def decoded_keys(values: Tensor, scales: Tensor, format: str) -> Tensor:
    """Of the indexer, from their bytes, in float64. That is exact."""
    if format == "indexer-mxfp4":
        codes = torch.stack((values & 15, values >> 4), -1).flatten(-2).int()
        sizes = ((codes & 7) << 9).short().view(torch.float16).double() * 2**14
        elements = sizes.where(codes < 8, -sizes)
    else:
        fp8 = torch.float8_e4m3fnuz if format == "indexer-fnuz" else torch.float8_e4m3fn
        elements = values.view(fp8).double()
    if format in ("indexer-fp8", "indexer-fnuz"):
        return elements * scales.view(torch.float32)
    factors = (scales.long() + 896 << 52).view(torch.float64).where(scales < 255, torch.nan)
    return elements * factors.repeat_interleave(32, -1)
