"""Elementwise operations and matrix products, as an H100 does them."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from .conversions import handle_of, rounded_to_odd, values_of

Operation = Callable[..., Any]

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def binary(builder: Any, a: Any, b: Any, operation: Operation) -> Any:
    x, y = values_of(a), values_of(b)
    if x.dtype == np.bool_ and operation in (np.add, np.subtract):  # one bit, which wraps
        operation = np.not_equal
    result = operation(x, y)
    if result.dtype == np.bool_:
        return interpreter.TensorHandle(result, tl.int1)
    return handle_of(result, a.dtype.scalar)


def unary(builder: Any, a: Any, operation: Operation) -> Any:
    return handle_of(operation(values_of(a)), a.dtype.scalar)


def of_two(operation: Operation) -> Operation:
    return lambda builder, a, b: binary(builder, a, b, operation)


def of_one(operation: Operation) -> Operation:
    return lambda builder, a: unary(builder, a, operation)


def larger(x: Any, y: Any) -> Any:
    """Skips NaN, and puts +0 above -0. NumPy's `fmax` does neither for every input."""
    return np.where((x > y) | np.isnan(y) | ((x == y) & np.signbit(y)), x, y)


def smaller(x: Any, y: Any) -> Any:
    return np.where((x < y) | np.isnan(y) | ((x == y) & np.signbit(x)), x, y)


def keeping_nan(choose: Operation) -> Operation:
    return lambda x, y: np.where(np.isnan(x) | np.isnan(y), x + y, choose(x, y))


def clamp(builder: Any, a: Any, lowest: Any, highest: Any, propagate_nan: Any) -> Any:
    for limit, choose in ((lowest, larger), (highest, smaller)):
        a = binary(
            builder, a, limit, keeping_nan(choose) if propagate_nan.name == "ALL" else choose
        )
    return a


def shifted_right(x: Any, y: Any) -> Any:
    """With its sign. Triton's own leaves its operands signed for whatever uses them next."""
    signed = f"i{x.itemsize}"
    return x.astype(signed) >> y.astype(signed)


def high_product(x: Any, y: Any) -> Any:
    """Of the operands' bits, taken as unsigned."""
    unsigned = f"u{x.itemsize}"
    wide = np.uint64 if x.itemsize < 8 else object
    product = x.astype(unsigned).astype(wide) * y.astype(unsigned).astype(wide)
    return (product >> 8 * x.itemsize).astype(unsigned)


def all_ones(builder: Any, dtype: Any) -> Any:
    return handle_of(~np.zeros(1, dtype=interpreter._get_np_dtype(dtype)), dtype.scalar)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return handle_of(_fused(values_of(a), values_of(b), values_of(c)), c.dtype.scalar)


def remainder(x: Any, y: Any) -> Any:
    """The compiler's, which is not C's: it rounds the quotient first."""
    return np.where(np.isinf(y), x, _fused(-np.trunc(x / y), y, x))


def _fused(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z` in float64, such that rounding it to the operands' type is the only rounding."""
    if x.dtype == np.float64:
        return np.vectorize(_fused_exactly, otypes=[np.float64])(x, y, z)
    product = x.astype(np.float64) * y  # exact
    total = product + z
    added = total - product
    return rounded_to_odd(total, (product - (total - added)) + (z - added))


def _fused_exactly(x: float, y: float, z: float) -> float:
    if not (math.isfinite(x) and math.isfinite(y) and x and y):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def dot(builder: Any, a: Any, b: Any, total: Any, precision: Any, imprecise_sums: int) -> Any:
    x, y = values_of(a), values_of(b)
    if a.dtype.scalar.is_fp32() and precision.name == "TF32":  # the low 13 bits are not read
        x, y = ((v.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for v in (x, y))
    return handle_of(np.matmul(x, y, dtype=total.data.dtype) + total.data, total.dtype.scalar)


def _flushed(x: Any) -> Any:
    """The instructions that end in `.ftz` take an fp32 subnormal for a zero."""
    return np.where(np.abs(x) < _SMALLEST_NORMAL, x * 0, x) if x.dtype == np.float32 else x


def _rounded(function: Operation) -> Operation:
    """NumPy's own fp32 functions are off by up to 4 ulps, and differ from one CPU to another."""
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


MATHS: dict[str, Operation] = {
    "ceil": lambda x: np.ceil(_flushed(x)),
    "cos": _rounded(np.cos),
    "exp": _rounded(np.exp),
    "exp2": lambda x: _flushed(_rounded(np.exp2)(x)),
    "floor": lambda x: np.floor(_flushed(x)),
    "log": _rounded(np.log),
    "log2": _rounded(np.log2),
    "rsqrt": lambda x: _rounded(lambda wide: 1 / np.sqrt(wide))(_flushed(x)),
    "sin": _rounded(np.sin),
    "sqrt": lambda x: np.sqrt(_flushed(x)),
}
"""Those that `triton.language` has."""

LIBDEVICE: dict[str, Operation] = {
    **{name: MATHS[name] for name in ("exp", "exp2", "log", "log2", "rsqrt", "sqrt")},
    "expm1": _rounded(np.expm1),
    "log1p": _rounded(np.log1p),
    "rint": np.rint,
    "tanh": _rounded(np.tanh),
}
