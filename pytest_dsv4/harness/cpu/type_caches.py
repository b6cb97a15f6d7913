"""Triton's interpreter works out types and shapes anew for each operation. This remembers them.

A constructor is skipped only once it has been seen to set just the attributes named here, so a
Triton that keeps more is slower, and not wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from triton.language import core
from triton.runtime.interpreter import InterpreterBuilder

_BLOCK_ATTRIBUTES = {"element_ty", "shape", "numel", "name"}
_TENSOR_ATTRIBUTES = {"handle", "shape", "numel", "type", "dtype"}


def remembering_dtypes(original: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[str, Any] = {}

    def numpy_dtype(dtype: Any) -> Any:
        name = dtype.scalar.name
        if name not in known:
            known[name] = original(dtype)
        return known[name]

    return numpy_dtype


def remembering_blocks(original: Callable[..., None]) -> Callable[..., None]:
    known: dict[tuple[object, ...], dict[str, object]] = {}

    def initialise(self: Any, element_ty: Any, shape: Any) -> None:
        if not isinstance(shape, (list, core.tuple)) or {*map(type, shape)} != {int}:
            original(self, element_ty, shape)
        elif (key := (element_ty.name, *shape)) in known:
            vars(self).update(known[key], element_ty=element_ty)
        else:
            original(self, element_ty, shape)
            if vars(self).keys() == _BLOCK_ATTRIBUTES:
                known[key] = dict(vars(self))

    return initialise


def remembering_shapes(original: Callable[..., None]) -> Callable[..., None]:
    known: dict[str, dict[str, object]] = {}

    def initialise(self: Any, handle: Any, type: Any) -> None:
        if sizes := known.get(type.name):
            vars(self).update(sizes, handle=handle, type=type, dtype=type.scalar)
            return
        original(self, handle, type)
        if vars(self).keys() == _TENSOR_ATTRIBUTES:
            known[type.name] = {"shape": self.shape, "numel": self.numel}

    return initialise


def remembering_broadcasts(original: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[tuple[str, str], list[tuple[Any, Any] | None]] = {}

    def broadcast(semantic: Any, *pair: Any) -> Any:
        key, builder = (pair[0].type.name, pair[1].type.name), semantic.builder
        if not isinstance(builder, InterpreterBuilder):
            return original(semantic, *pair)
        if key not in known:
            known[key] = [
                None if made is given else (made.type, made.type.to_ir(builder))
                for given, made in zip(pair, original(semantic, *pair), strict=True)
            ]
        left, right = known[key]
        return _widened(builder, pair[0], left), _widened(builder, pair[1], right)

    return broadcast


def _widened(builder: Any, value: Any, to: tuple[Any, Any] | None) -> Any:
    if to is None:
        return value
    type, ir_type = to
    if value.type.is_block():
        return core.tensor(builder.create_broadcast(value.handle, ir_type.shape), type)
    return core.tensor(builder.create_splat(ir_type, value.handle), type)
