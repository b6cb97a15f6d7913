"""Gives Triton's interpreter the intrinsics that it lacks: PDL's two, and libdevice's maths."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.interpreter import TensorHandle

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


def install() -> None:
    # Launches run one after another, so there is nothing to wait for.
    for name in ("gdc_wait", "gdc_launch_dependents"):
        for module in (cuda, cuda.gdc):
            setattr(module, name, functools.partial(executed.add, name))
    for module in (libdevice, cuda.libdevice):
        for name, function in list(vars(module).items()):
            if getattr(function, "__module__", None) == module.__name__:
                setattr(module, name, functools.partial(_elementwise, name))


def _elementwise(name: str, *arguments: Any) -> Any:
    if name not in _MATHS:  # left alone it would return None, and the target would be blamed
        raise Unsupported(f"Triton's interpreter cannot run libdevice.{name}")
    (values,) = arguments
    data = values.handle.data
    rounded = _MATHS[name](data.astype(np.float64)).astype(data.dtype)
    return tl.tensor(TensorHandle(rounded, values.dtype.scalar), values.type)
