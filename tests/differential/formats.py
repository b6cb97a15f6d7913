"""Tensors to exact values and back. Floats are held as float64, and integers as Python's."""

import math
from fractions import Fraction

import numpy as np
import torch

BOOL = ("int1",)
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = ("float8e4nv", "float8e5")

# Significant bits. Torch's `finfo` has them too, but not for every release's FP8.
PRECISION = dict(zip(FLOATS + FP8, (11, 8, 24, 53, 4, 3), strict=True))
_IN_TORCH = {"int1": "bool", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}


def torch_type(dtype):
    return getattr(torch, _IN_TORCH.get(dtype, dtype))


def width(dtype):
    return 1 if dtype in BOOL else 8 * torch_type(dtype).itemsize


def limits(dtype):
    if dtype in PRECISION:
        return -torch.finfo(torch_type(dtype)).max, torch.finfo(torch_type(dtype)).max
    lowest = -(2 ** (width(dtype) - 1)) if dtype in SIGNED else 0
    return lowest, lowest + 2 ** width(dtype) - 1


def smallest_normal(dtype):
    return torch.finfo(torch_type(dtype)).smallest_normal


def ulp(values, dtype):
    _, exponent = np.frexp(np.maximum(np.abs(values), smallest_normal(dtype)))
    return np.ldexp(1.0, exponent - PRECISION[dtype])


def whole(values):
    return np.frompyfunc(int, 1, 1)(values)


def fit(values, dtype, rounding=np.rint):
    """Integers wrap. Floats round to nearest even, and overflow to infinity, or saturate in FP8."""
    lowest, highest = limits(dtype)
    if dtype not in PRECISION:
        return (whole(values) - lowest) % 2 ** width(dtype) + lowest
    if values.dtype == object:  # by way of float64 they would be rounded twice
        values = np.frompyfunc(lambda value: _round_exactly(value, dtype), 1, 1)(values)
    values = values.astype(np.float64)
    step = ulp(values, dtype)
    rounded = np.where(np.isfinite(values), rounding(values / step) * step, values)
    if dtype in FP8:
        return rounded.clip(lowest, highest)
    return np.where(np.abs(rounded) > highest, rounded * math.inf, rounded)


def _round_exactly(value, dtype):
    if isinstance(value, float):
        return value
    sign, size = -1.0 if value < 0 else 1.0, abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()  # dyadic, so exact
    lowest = math.frexp(smallest_normal(dtype))[1] - 1
    step = Fraction(2) ** (max(exponent, lowest) + 1 - PRECISION[dtype])
    size = round(size / step) * step
    return sign * (math.inf if size > limits(dtype)[1] else float(size))


def to_tensor(values, dtype):
    if dtype in PRECISION:
        return torch.from_numpy(values.astype(np.float64)).to(torch_type(dtype))
    return torch.from_numpy(values.astype(_IN_TORCH.get(dtype, dtype)))


def from_tensor(tensor):
    if tensor.is_floating_point():
        return tensor.double().numpy()
    return whole(tensor.numpy())
