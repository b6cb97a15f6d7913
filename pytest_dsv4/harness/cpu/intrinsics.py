"""Gives Triton's interpreter the intrinsics that it lacks: PDL's two, and libdevice's maths."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from .errors import Unsupported

executed: set[str] = set()
"""The PDL instructions that kernels have come to."""

_MATHS: dict[str, Callable[[Any], Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}


def noting(name: str) -> Callable[[], None]:
    """Launches run one after another, so there is nothing to wait for."""
    return functools.partial(executed.add, name)


def with_maths(libdevice: Any) -> Any:
    for name, function in list(vars(libdevice).items()):
        if getattr(function, "__module__", None) == libdevice.__name__:
            setattr(libdevice, name, functools.partial(_elementwise, name))
    return libdevice


def _elementwise(name: str, *arguments: Any) -> Any:
    if name not in _MATHS:  # left alone it would return None, and the target would be blamed
        raise Unsupported(f"Triton's interpreter cannot run libdevice.{name}")
    (values,) = arguments
    data = values.handle.data
    rounded = _MATHS[name](data.astype(np.float64)).astype(data.dtype)
    return tl.tensor(interpreter.TensorHandle(rounded, values.dtype.scalar), values.type)
