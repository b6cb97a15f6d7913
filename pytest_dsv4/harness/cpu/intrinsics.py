"""Gives Triton's interpreter the intrinsics that it lacks, or else stops the kernel unblamed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl

from .arithmetic import LIBDEVICE
from .conversions import handle_of
from .errors import Unsupported

executed: set[str] = set()
"""The PDL instructions that kernels have come to."""


def noting(name: str) -> Callable[[], None]:
    """Launches run one after another, so there is nothing to wait for."""
    return functools.partial(executed.add, name)


def with_maths(libdevice: Any) -> Any:
    for name, function in list(vars(libdevice).items()):
        if getattr(function, "__module__", None) == libdevice.__name__:
            setattr(libdevice, name, functools.partial(_elementwise, name))
    return libdevice


def _elementwise(name: str, *arguments: Any) -> Any:
    if name not in LIBDEVICE:  # left alone it would return None, and the target would be blamed
        raise Unsupported(f"Triton's interpreter cannot run libdevice.{name}")
    (values,) = arguments
    return tl.tensor(handle_of(LIBDEVICE[name](values.handle.data), values.dtype), values.type)


def dot_scaled(*args: Any, **kwargs: Any) -> Any:
    """Only Triton 3.9 has one, which reads bf16 by way of fp16."""
    raise Unsupported("Triton's interpreter cannot run tl.dot_scaled")


def missing(builder: Any, name: str) -> Any:
    """An operation that the builder lacks would otherwise be the target's AttributeError."""
    if name.startswith(("create_", "get_")):
        raise Unsupported(f"Triton's interpreter has no {name}")
    raise AttributeError(name)
