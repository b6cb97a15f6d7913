"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts import quantising, records
from pytest_dsv4.contracts.compress.oracle import Compressed
from pytest_dsv4.contracts.formats import E4M3
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.records import bytes_of


def known(call: Call) -> dict[str, object]:
    step, pool = Compressed(call), call.case.pool
    returned = torch.stack(step.returned) if step.must_return else None
    if step.slots is None:
        return {"rows": step.rows, "returned": returned, "stored": None}
    layout, byte = pool.layout, torch.arange(256, device=step.rows.device)
    in_a_page = torch.arange(pool.page_bytes).view(1, pool.page_size, -1).to(byte)
    is_e4m3 = layout.scale == "e4m3"
    scale_of = records.value_of(byte, E4M3) if is_e4m3 else records.power_of_two(byte - 127)
    codes = torch.stack((byte & 15, byte >> 4), 1) if layout.is_fp4 else byte[:, None]
    cells = torch.stack(quantising.cells(layout, byte.device))[:, codes]
    if is_e4m3:  # under a scale that is itself rounded, the largest value may saturate
        cells = cells.where(cells.abs() < layout.element.largest, cells * torch.inf)
    plain = torch.stack(quantising.plain_columns(step.stored, layout))
    return {
        "rows": step.rows,
        "returned": returned,
        "stored": torch.stack(quantising.before_scaling(step.stored, layout)),
        "pages": step.slots[:, None] // pool.page_size,
        "offsets": records.records_in(in_a_page, layout)[step.slots % pool.page_size].int(),
        "sizes": [layout.element_bytes, 2 * layout.plain, layout.scale_bytes],
        "cells": cells,
        "scale_of": None if layout.scale == "fp32" else scale_of,
        "coarsest": quantising.coarsest_scales(step.stored, layout),
        "plain": plain if layout.plain else None,
    }


def counted(call: Call, rows: slice) -> dict[str, Tensor]:
    step = Compressed(call)
    mask = torch.zeros_like(step.places, dtype=torch.bool)
    mask[rows] = torch.zeros_like(mask).index_fill_(0, step.rows, True)[rows]
    masks = {"entries": mask} if step.must_return else {}
    if step.slots is not None:
        masks["cache"] = bytes_of(step.slots[mask[step.rows]], call.case.pool)
    return masks


def assert_right(
    entries: Tensor,
    cache: Tensor,
    rows: Tensor,
    returned: Tensor | None,
    stored: Tensor | None,
    pages: Tensor,
    offsets: Tensor,
    sizes: list[int],
    cells: Tensor,
    scale_of: Tensor | None,
    coarsest: Tensor,
    plain: Tensor | None,
) -> None:
    if returned is not None:
        # `rows` complete an entry. Its request's accepted tokens put it between these two.
        low, high = returned
        assert ((low <= entries[rows]) & (entries[rows] <= high)).all(), "an entry is wrong"
    if stored is not None:
        codes, rest, scales = cache.flatten(1)[pages, offsets].split_with_sizes(sizes, 1)
        if scale_of is not None:
            scales = scale_of[scales[:, : coarsest.shape[1]].long()]
        else:
            scales = scales.flatten().clone().view(torch.float32).view_as(coarsest)
        assert (scales <= coarsest).all(), "a scale is too large"
        # `cells` has the values that round to each byte, and `stored` those that are due.
        spread = scales.repeat_interleave(stored.shape[2] // coarsest.shape[1], 1)
        low, high = cells[:, codes.long()].flatten(2) * spread
        assert ((low <= stored[1]) & (stored[0] <= high)).all(), "a stored entry is wrong"
        if plain is not None:
            rest = rest.flatten().clone().view(torch.bfloat16).view_as(plain[0])
            assert ((plain[0] <= rest) & (rest <= plain[1])).all(), "a stored RoPE part is wrong"
