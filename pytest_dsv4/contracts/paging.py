"""Block tables as an allocator leaves them, and the ordinary contents of a cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import Format
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.harness.run.bits import mix, ranks, send


def block_table(
    used: Sequence[int], width: int, pages: int, salt: int, device: torch.device, shared: int = 0
) -> Tensor:
    """[requests, width], in int64: `used[i]` shuffled pages out of `pages` for request i, then -1.

    All requests have the same first `shared`, as with a cached prefix. The rest are dealt out in
    turn, so two requests meet again only where there are too few pages.
    """
    order = ranks(mix(torch.arange(pages, device=device), salt))
    column, counts = torch.arange(width, device=device), send(used, device)[:, None]
    shared = min(shared, pages - 1)
    own = (counts - shared).clamp(min=0)
    dealt = shared + (own.cumsum(0) - own + column - shared) % (pages - shared)
    return order[column.where(column < shared, dealt)].where(column < counts, -1)


def slots_at(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Row i of `positions`, through row i of `table`."""
    return table.long().gather(1, positions // page_size) * page_size + positions % page_size


def ordinary_records(format: Format, count: int, salt: int, device: torch.device) -> Tensor:
    """Finite, exact in bf16, of either sign, and up to about 4. Scales differ among groups."""
    kind = format.element
    cell = torch.arange(count * format.width, device=device).view(count, format.width)
    noise = mix(cell, salt)
    sizes = noise % 8 if format.is_fp4 else (kind.bias + 3 << 3) + noise % 38
    codes = sizes | (noise >> 16 & 1) << kind.bits - 1
    exponents = (noise[:, : format.groups] >> 20) % 3 - (3 if format.is_fp4 else 8)
    plain = records.value_of(codes[:, format.quantised :], kind) / 128
    return records.pack(
        format, codes[:, : format.quantised], records.power_of_two(exponents), plain
    )


def ordinary_pages(pool: Pool, salt: int, device: torch.device) -> Tensor:
    held = ordinary_records(pool.layout, pool.slots, salt, device)
    return records.in_pages(held, pool.layout, pool.page_size)
