"""Where a value can lie after honest roundings: bounds in float64, which every oracle shares."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pytest_dsv4.contracts.records import exponent_of, power_of_two

ROUNDOFF = 2.0**-24
"""The relative error of one rounding to fp32."""
BF16_ROUNDOFF = 2.0**-8
LEAST_NORMAL = 2.0**-126
"""Of fp32 and bf16. A GPU may flush what is smaller to 0."""


class Interval(NamedTuple):
    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, value: Tensor, error: Tensor | float = 0) -> Interval:
        return cls(value.double() - error, value.double() + error)

    @property
    def most(self) -> Tensor:
        """The largest magnitude."""
        return self.low.abs().maximum(self.high.abs())

    @property
    def least(self) -> Tensor:
        return self.low.clamp(min=0) - self.high.clamp(max=0)

    def columns(self, which: slice) -> Interval:
        return Interval(self.low[..., which], self.high[..., which])

    def widened(self, error: Tensor | float) -> Interval:
        return Interval(self.low - error, self.high + error)

    def times(self, other: Interval) -> Interval:
        products = torch.stack([a * b for a in self for b in other])
        return Interval(products.amin(0), products.amax(0))

    def in_bfloat16(self) -> Interval:
        """Rounding never reverses an order, so it is enough to round the ends."""
        return Interval(to_bfloat16(self.low), to_bfloat16(self.high))

    def perhaps_in_bfloat16(self) -> Interval:
        """For a step that one kernel rounds, and another does not."""
        rounded = self.in_bfloat16()
        return Interval(self.low.minimum(rounded.low), self.high.maximum(rounded.high))

    def holds(self, values: Tensor) -> Tensor:
        """False for NaN."""
        return (self.low <= values) & (values <= self.high)


def joined(*parts: Interval) -> Interval:
    """Along the last axis."""
    return Interval(*(torch.cat(ends, -1) for ends in zip(*parts, strict=True)))


def to_bfloat16(values: Tensor) -> Tensor:
    """The nearest, in float64. torch's own cast rounds twice, by way of fp32."""
    step = power_of_two(exponent_of(values).clamp(-126, 127) - 7)
    return (values / step).round() * step
