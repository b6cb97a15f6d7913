"""Reductions, scans, histograms and atomics, as an H100 does them."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from .conversions import handle_of, values_of
from .errors import Unsupported


def _sum(values: Any, **along: Any) -> list[Any]:
    return [np.add.reduce(values, dtype=values.dtype, **along)]


def _largest(values: Any, **along: Any) -> list[Any]:
    """Skips NaN, and puts +0 above -0."""
    result = np.maximum.reduce(values, **along)
    if values.dtype.kind == "f" and not (np.abs(result) > 0).all():
        nan = np.isnan(values)
        result = np.maximum.reduce(np.where(nan, -np.inf, values), **along)
        negative = (nan | np.signbit(values)).all(**along)
        result = np.where(nan.all(**along), np.nan, np.copysign(result, np.where(negative, -1, 1)))
    return [result]


def _smallest(values: Any, **along: Any) -> list[Any]:
    if values.dtype.kind == "f":
        return [-_largest(-values, **along)[0]]
    return [np.minimum.reduce(values, **along)]


def _with_index(name: str, leftmost: bool, values: Any, **along: Any) -> list[Any]:
    """On a GPU any element of a row with a NaN may win, and unless `leftmost` any of a tie.

    Here a NaN does, and the last of a tie, since kernels that rely on luck hope for the others.
    """
    axis, find = along["axis"], getattr(np, f"arg{name}")
    if leftmost:
        index = find(values, **along)
    else:
        index = values.shape[axis] - 1 - find(np.flip(values, axis), **along)
    return [getattr(np, name)(values, **along), index]


COMBINERS: dict[str, Callable[..., list[Any]]] = {
    "_sum_combine": _sum,
    "_elementwise_max": _largest,
    "_elementwise_min": _smallest,
    "_argmax_combine_tie_break_left": functools.partial(_with_index, "max", True),
    "_argmax_combine_tie_break_fast": functools.partial(_with_index, "max", False),
    "_argmin_combine_tie_break_left": functools.partial(_with_index, "min", True),
    "_argmin_combine_tie_break_fast": functools.partial(_with_index, "min", False),
    # Right without us, but one element at a time, and every step of a sort has one.
    "_xor_combine": lambda values, **along: [np.bitwise_xor.reduce(values, **along)],
    "_or_combine": lambda values, **along: [np.bitwise_or.reduce(values, **along)],
}
"""By their names in `triton.language.standard`."""


def reduce(original: Callable[..., Any], self: Any, operands: Any) -> Any:
    name = self.combine_fn.fn.__name__
    if name not in COMBINERS or self.combine_fn is not getattr(tl.standard, name):
        has_lanes = self.axis is not None and len(operands[0].shape) > 1
        by_slices = has_lanes and _is_elementwise(self.combine_fn.fn)
        return (_fold if by_slices else original)(self, operands)
    values = values_of(operands[0].handle)
    results = COMBINERS[name](values, axis=self.axis, keepdims=bool(self.keep_dims))
    return [_tensor(result, like.dtype) for result, like in zip(results, operands, strict=True)]


_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.For, ast.BoolOp, ast.Not)


@functools.cache
def _is_elementwise(combiner: Callable[..., Any]) -> bool:
    """It has no branch, and calls nothing that could hold one."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(combiner)))))
    calls = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    branches = any(isinstance(node, _BRANCHES) for node in nodes)
    return not branches and all(call.startswith("tl.") for call in calls)


def _fold(self: Any, operands: Any) -> list[Any]:
    """In the interpreter's order, but a slice at a time where it takes one element."""
    lanes = [np.moveaxis(values_of(operand.handle), self.axis, 0) for operand in operands]
    slices = (
        tuple(_tensor(part, like.dtype) for part, like in zip(parts, operands, strict=True))
        for parts in zip(*lanes, strict=True)
    )
    total = next(slices)
    for following in slices:
        combined = self.combine_fn.fn(*total, *following)
        total = combined if isinstance(combined, tuple) else (combined,)
    return [tl.expand_dims(part, self.axis) if self.keep_dims else part for part in total]


def cumsum(self: Any, operand: Any) -> list[Any]:
    return [_tensor(np.cumsum(values_of(operand.handle), axis=self.axis), operand.dtype)]


def _tensor(values: Any, dtype: Any) -> Any:
    shape = list(values.shape)
    handle = handle_of(np.atleast_1d(values), dtype)
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)


def histogram(builder: Any, data: Any, bins: int, mask: Any) -> Any:
    values = data.data if mask is None else data.data[mask.data]
    if ((values < 0) | (values >= bins)).any():  # Triton 3.6 wraps it, and later ones drop it
        raise Unsupported("`tl.histogram` of a value that has no bin is undefined on a GPU")
    return handle_of(np.bincount(values.astype(np.int64), minlength=bins), tl.int32)


def atomic(
    original: Callable[..., Any], builder: Any, kind: Any, pointer: Any, operand: Any, *rest: Any
) -> Any:
    dtype = operand.dtype.scalar
    if kind.name == "XCHG" and dtype.is_floating() and dtype.primitive_bitwidth >= 32:
        bits = builder.create_bitcast(operand, tl.uint32 if dtype.is_fp32() else tl.uint64)
        return builder.create_bitcast(original(builder, kind, pointer, bits, *rest), dtype)
    if dtype.is_bf16():
        raise Unsupported("Triton's interpreter cannot run an atomic operation on bf16")
    return original(builder, kind, pointer, operand, *rest)
