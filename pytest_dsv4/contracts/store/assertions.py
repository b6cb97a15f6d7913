"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts import quantising, records
from pytest_dsv4.contracts.formats import E4M3
from pytest_dsv4.contracts.intervals import Interval
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.store.oracle import bound_tokens, due_from, may_write


def known(call: Call) -> dict[str, object]:
    format, device = call.case.pool.layout, call.inputs["cache"].device
    bound = bound_tokens(call.case, call.inputs)
    due = Interval(*(end[bound] for end in due_from(call.case, call.inputs)))
    places = torch.arange(call.inputs["cache"].numel(), device=device).view_as(call.inputs["cache"])
    used = slice(-1 if format.plain else None)
    byte, is_e4m3 = torch.arange(256, device=device), format.scale == "e4m3"
    scale_of = records.value_of(byte, E4M3) if is_e4m3 else records.power_of_two(byte - 127)
    plain = torch.stack(quantising.plain_columns(due, format))
    return {
        "places": records.records_in(places, format)[call.inputs["slots"][bound], used],
        "ends": [format.element_bytes, format.value_bytes],
        "nibble": 15 if format.is_fp4 else None,
        "scale_of": None if format.scale == "fp32" else scale_of,
        "coarsest": quantising.coarsest_scales(due, format),
        "cells": torch.stack(quantising.cells(format, device)),
        "due": torch.stack(quantising.before_scaling(due, format)),
        "ample": quantising.saturating_scales(due, format) if is_e4m3 else None,
        "due_plain": plain if format.plain else None,
        "canonical": quantising.canonical(call.inputs["values"][: call.case.tokens][bound], format)[
            :, used
        ],
    }


def counted(call: Call, rows: slice) -> dict[str, Tensor]:
    slots = torch.full_like(call.inputs["slots"], -1)
    slots[rows] = call.inputs["slots"].where(bound_tokens(call.case, call.inputs), -1)[rows]
    return may_write(call.case, call.step, {"slots": slots})


def assert_right(
    cache: Tensor,
    places: Tensor,
    ends: list[int],
    nibble: int | None,
    scale_of: Tensor | None,
    coarsest: Tensor,
    cells: Tensor,
    due: Tensor,
    ample: Tensor | None,
    due_plain: Tensor | None,
    canonical: Tensor,
    ties: str | None,
) -> None:
    # A row of `places` is where one token's record lies: elements, bf16 columns, scales.
    held = cache.flatten()[places]
    codes, plain, scales = (part.contiguous() for part in held.tensor_split(ends, 1))
    if nibble is not None:
        codes = torch.stack((codes & nibble, codes >> 4), 2).flatten(1)
    if scale_of is not None:
        scales = scale_of[scales.long()]
    else:
        scales = scales.flatten().clone().view(torch.float32)[:, None].double()
    assert (scales <= coarsest).all(), "a scale is too large, or NaN"
    # `cells` bounds what rounds to each code, and `due` the value in float64.
    spread = codes.shape[1] // scales.shape[1]
    low, high = cells[:, codes.long()] * scales.repeat_interleave(spread, 1)
    if ample is not None:
        # From the nearest e4m3 scale on, which may be 0, a value may saturate at 6.
        reach = (6 * scales).where(scales >= ample, torch.inf).repeat_interleave(spread, 1)
        due = due.clamp(-reach, reach)
    assert ((low <= due[1]) & (due[0] <= high)).all(), "an element is not the nearest to its value"
    if due_plain is not None:
        plain = plain.flatten().clone().view(torch.bfloat16).view(due_plain[0].shape)
        assert ((due_plain[0] <= plain) & (plain <= due_plain[1])).all(), "a bf16 column is wrong"
    if ties is not None:
        assert held.equal(canonical), "the bytes are not the canonical ones"
