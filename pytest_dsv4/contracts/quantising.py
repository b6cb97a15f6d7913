"""Whether a record is a legal quantisation of values that are known within an interval.

Writers choose their scales differently, so the scale is only bounded. Under the writer's own
scale, each element must then be the nearest to its value.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import E4M3, Format, SmallFloat
from pytest_dsv4.contracts.intervals import LEAST_NORMAL, ROUNDOFF, Interval, joined
from pytest_dsv4.contracts.records import exponent_of, power_of_two

FLOOR = 1e-4
"""A writer may take a group's largest value to be this, where it is less."""
_LEAST_E4M3 = 2.0**-9
_SCALING = 4 * ROUNDOFF  # a reciprocal and a product, or a fast division
_LOGARITHM = 2.0**-18  # ceil(log2(x)) in fp32 can pass a power of two that x only nears


class Quantised(NamedTuple):
    """Each is [..., width]."""

    values: Tensor
    """What the records decode to."""
    stands_for: Interval
    """The values that a writer may round to those."""
    not_finite: Tensor
    too_coarse: Tensor
    """Its group's scale is larger than any writer needs, or is negative."""
    not_nearest: Tensor


def judged(held: Tensor, format: Format, due: Interval) -> Quantised:
    """`held` is [..., record_bytes], and `due` [..., width]."""
    kind, largest = format.element, _in_groups(due.most, format).amax(-1)
    scales = records.scales_of(held, format)
    coarse = (scales < 0) | (scales > _coarsest(largest, format))
    may_saturate = torch.zeros_like(coarse)
    if format.scale == "e4m3":  # a scale that is rounded to the nearest can be too small
        least = _in_groups(due.least, format).amax(-1)
        may_saturate = scales >= _nearest(least / kind.largest * (1 - _SCALING), E4M3)
    scales, coarse, may_saturate = (
        each.repeat_interleave(format.group, -1) for each in (scales, coarse, may_saturate)
    )
    cell = _cell(records.codes_of(held, format), kind, may_saturate)
    cell = Interval(cell.low * scales, cell.high * scales)
    if format.scale == "e4m3":  # a scale of 0 stands for a group that rounds to it
        nothing = Interval.around(scales, kind.largest * _LEAST_E4M3 / 2 * (1 + _SCALING))
        cell = Interval(*(a.where(scales == 0, b) for a, b in zip(nothing, cell, strict=True)))
    if format.scale in ("e4m3", "fp32"):  # a power of two scales exactly
        cell = Interval(
            cell.low - cell.low.abs() * _SCALING, cell.high + cell.high.abs() * _SCALING
        )
    cell = cell.widened(LEAST_NORMAL * (cell.least == 0))
    values = records.decode(held, format)
    scaled = due.columns(slice(format.quantised))
    wrong = ~((cell.low <= scaled.high) & (scaled.low <= cell.high))
    if format.plain:
        plain = values[..., format.quantised :]
        allowed = due.columns(slice(format.quantised, None)).in_bfloat16()
        flushed = (plain == 0) & (allowed.least < LEAST_NORMAL)
        wrong = torch.cat((wrong, ~(allowed.holds(plain) | flushed)), -1)
        coarse = torch.cat((coarse, torch.zeros_like(flushed)), -1)
        cell = joined(cell, Interval.around(plain))
    return Quantised(values, cell, ~values.isfinite(), coarse, wrong)


def canonical(values: Tensor, format: Format) -> Tensor:
    """The records of a writer that takes the least scale that fits, and rounds ties to even."""
    kind, values = format.element, values.double()
    groups = _in_groups(values, format)
    largest = groups.abs().amax(-1)
    if format.scale == "e4m3":
        scales = _nearest((largest / kind.largest).clamp(min=_LEAST_E4M3), E4M3)
    else:
        scales = _power_from(largest.clamp(min=FLOOR) / kind.filled_to)
    elements = (groups / scales[..., None]).clamp(-kind.filled_to, kind.filled_to)
    codes = records.code_of(elements.flatten(-2), kind)
    return records.pack(format, codes, scales, values[..., format.quantised :])


def _in_groups(values: Tensor, format: Format) -> Tensor:
    return torch.unflatten(values[..., : format.quantised], -1, (format.groups, format.group))


def _coarsest(largest: Tensor, format: Format) -> Tensor:
    needed = largest.clamp(min=FLOOR) / format.element.filled_to * (1 + _LOGARITHM)
    if format.scale != "e4m3":
        return _power_from(needed)
    step = power_of_two(exponent_of(needed).clamp(min=1 - E4M3.bias) - E4M3.mantissa_bits)
    return (needed / step).ceil() * step


def _cell(codes: Tensor, kind: SmallFloat, may_saturate: Tensor) -> Interval:
    """From half way to the element below to half way to the one above, before scaling."""
    value = records.value_of(codes, kind)
    size = value.abs()
    up, down = (
        power_of_two(exponent_of(each).clamp(min=1 - kind.bias) - kind.mantissa_bits - 1)
        for each in (size, size * (1 - ROUNDOFF))
    )
    up = up.masked_fill(may_saturate & (size == kind.largest), math.inf)
    return Interval(value - up.where(value < 0, down), value + down.where(value < 0, up))


def _power_from(values: Tensor) -> Tensor:
    """The least power of two that is no smaller."""
    below = power_of_two(exponent_of(values))
    return below.where(below == values, 2 * below)


def _nearest(values: Tensor, kind: SmallFloat) -> Tensor:
    return records.value_of(records.code_of(values, kind), kind)
