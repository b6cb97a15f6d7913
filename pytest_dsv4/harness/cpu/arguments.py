"""Gives a kernel's scalar arguments the types that a real launch gives them.

The interpreter leaves a float a Python float, cannot hold a bool, and ignores annotations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import jit

from .conversions import handle_of


def scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(handle_of(np.array([value]), dtype), dtype)


def by_value(original: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, int | float):
        return original(value)
    return scalar(value, _named(jit.mangle_type(value)))


def by_annotation(executor: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    annotations = executor.fn.__annotations__

    def typed(name: str | None, value: Any) -> Any:
        if isinstance(value, int | float) and name in annotations:
            annotation = jit._normalize_ty(annotations[name])
            if annotation in jit.type_canonicalisation_dict.values():
                return scalar(value, _named(annotation))
        return value

    names = iter(executor.arg_names)
    positional = [typed(next(names, None), value) for value in args]
    return positional, {name: typed(name, value) for name, value in kwargs.items()}


@functools.cache
def _named(name: str) -> Any:
    return tl.str_to_ty(name, None)
