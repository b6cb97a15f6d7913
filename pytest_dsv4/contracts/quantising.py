"""Whether a record is a legal quantisation of values that are known within an interval.

Writers choose their scales differently, so the scale is only bounded. Under the writer's own
scale, each element must then be the nearest to its value.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import E2M1, E4M3, Format, SmallFloat
from pytest_dsv4.contracts.intervals import LEAST_NORMAL, ROUNDOFF, Interval
from pytest_dsv4.contracts.records import exponent_of, power_of_two

FLOOR = 1e-4
"""Some writers raise a group's largest value to this, and others its scale, which is coarser."""
_LEAST_E4M3 = 2.0**-9
_SCALING = 4 * ROUNDOFF  # a reciprocal and a product, or a fast division
_LOGARITHM = 2.0**-18  # ceil(log2(x)) in fp32 can pass a power of two that x only nears
UNSCALED = E2M1.largest * _LEAST_E4M3 / 2 * (1 + _SCALING)
"""Up to this, a group's e4m3 scale may round to 0."""


class Quantised(NamedTuple):
    """Each is [..., width]."""

    values: Tensor
    """What the records decode to."""
    not_finite: Tensor
    too_coarse: Tensor
    """Its group's scale is larger than any writer needs, or is negative."""
    not_nearest: Tensor


def judged(held: Tensor, format: Format, due: Interval) -> Quantised:
    """`held` is [..., record_bytes], and `due` [..., width]."""
    codes, scales = records.codes_of(held, format), records.scales_of(held, format)
    coarse = (scales < 0) | (scales > coarsest_scales(due, format))
    coarse, each = (part.repeat_interleave(format.group, -1) for part in (coarse, scales))
    low, high = (ends[codes] * each for ends in cells(format, held.device))
    if format.scale == "e4m3":
        ample = (scales >= saturating_scales(due, format)).repeat_interleave(format.group, -1)
        element, top = records.value_of(codes, format.element), format.element.largest
        low = low.masked_fill(ample & (element == -top), -math.inf)
        high = high.masked_fill(ample & (element == top), math.inf)
        low, high = low.masked_fill(each == 0, -UNSCALED), high.masked_fill(each == 0, UNSCALED)
    cell, scaled = Interval(low, high), before_scaling(due, format)
    values = records.decode(held, format)
    wrong = ~((cell.low <= scaled.high) & (scaled.low <= cell.high))
    if format.plain:
        plain = values[..., format.quantised :]
        off = ~plain_columns(due, format).holds(plain)
        wrong, coarse = torch.cat((wrong, off), -1), torch.cat((coarse, torch.zeros_like(off)), -1)
    return Quantised(values, ~values.isfinite(), coarse, wrong)


def canonical(values: Tensor, format: Format) -> Tensor:
    """The records of a writer that takes the least scale that fits, and rounds ties to even."""
    kind, values = format.element, values.double()
    groups = _in_groups(values, format)
    largest = groups.abs().amax(-1)
    if format.scale == "e4m3":
        scales = nearest((largest / kind.largest).clamp(min=_LEAST_E4M3), E4M3)
    else:
        scales = _power_from(largest.clamp(min=FLOOR) / kind.filled_to)
    elements = (groups / scales[..., None]).clamp(-kind.filled_to, kind.filled_to)
    codes = records.code_of(elements.flatten(-2), kind)
    return records.pack(format, codes, scales, values[..., format.quantised :])


def coarsest_scales(due: Interval, format: Format) -> Tensor:
    """[..., groups]: what fits each group, or the floor, rounded up to a scale that writers use."""
    needed = _in_groups(due.most, format).amax(-1) / format.element.filled_to
    needed = needed.clamp(min=FLOOR) * (1 + _LOGARITHM)
    if format.scale != "e4m3":
        return _power_from(needed)
    step = power_of_two(exponent_of(needed).clamp(min=1 - E4M3.bias) - E4M3.mantissa_bits)
    return (needed / step).ceil() * step


def saturating_scales(due: Interval, format: Format) -> Tensor:
    """[..., groups]. The nearest e4m3 scale can be too small: from it on, elements may saturate."""
    needed = _in_groups(due.least, format).amax(-1) / format.element.largest
    return nearest(needed * (1 - _SCALING), E4M3)


def before_scaling(due: Interval, format: Format) -> Interval:
    """[..., quantised]: what a writer may round to the elements.

    The model rounds an MXFP4 key under the least scale that fits. A writer may pack that result
    under another scale: half of it if the largest value was rounded down, or its own floor.
    """
    values = _perhaps_flushed(due.columns(slice(format.quantised)))
    if not (format.is_fp4 and format.scale == "ue8m0"):
        return values
    low, high = values
    for sizes in (due.least, due.most):
        needed = _in_groups(sizes, format).amax(-1) / format.element.largest
        scales = _power_from(needed.clamp(min=LEAST_NORMAL)).repeat_interleave(format.group, -1)
        low = low.minimum(nearest(values.low / scales, format.element) * scales)
        high = high.maximum(nearest(values.high / scales, format.element) * scales)
    return Interval(low, high)


def plain_columns(due: Interval, format: Format) -> Interval:
    return _perhaps_flushed(due.columns(slice(format.quantised, None))).in_bfloat16()


@functools.cache
def cells(format: Format, device: torch.device) -> Interval:
    """By code, before scaling: from half way to the element below to half way to the one above."""
    kind = format.element
    value = records.value_of(torch.arange(2**kind.bits, device=device), kind)
    size = value.abs()
    up, down = (
        power_of_two(exponent_of(each).clamp(min=1 - kind.bias) - kind.mantissa_bits - 1)
        for each in (size, size * (1 - ROUNDOFF))
    )
    low, high = value - up.where(value < 0, down), value + down.where(value < 0, up)
    error = _SCALING * (format.scale in ("e4m3", "fp32"))  # a power of two scales exactly
    return Interval(low - low.abs() * error, high + high.abs() * error)


def _perhaps_flushed(values: Interval) -> Interval:
    low, high = values
    return Interval(
        low.masked_fill((low > 0) & (low < LEAST_NORMAL), 0),
        high.masked_fill((high < 0) & (high > -LEAST_NORMAL), 0),
    )


def _in_groups(values: Tensor, format: Format) -> Tensor:
    return torch.unflatten(values[..., : format.quantised], -1, (format.groups, format.group))


def _power_from(values: Tensor) -> Tensor:
    """The least power of two that is no smaller."""
    below = power_of_two(exponent_of(values))
    return below.where(below == values, 2 * below)


def nearest(values: Tensor, kind: SmallFloat) -> Tensor:
    return records.value_of(records.code_of(values.nan_to_num(), kind), kind)
