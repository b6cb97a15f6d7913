"""Triton's interpreter works out types and shapes anew for each operation. This remembers them.

A constructor is skipped only once it has been seen to set just the attributes named here, so a
Triton that keeps more is slower, and not wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from triton.language import core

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
