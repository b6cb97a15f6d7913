"""vLLM's compiled operators, opened without `import vllm`, which takes ten seconds or more.

A worker is replaced after each hang or crash, so that time would come out of every shrink.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from pytest_dsv4.adapters.looking import folder_of
from pytest_dsv4.core.errors import AdapterError

_LIBRARIES = ("_C_stable_libtorch.*so", "_C.*so")


@functools.cache
def operator(name: str) -> Any:
    """`torch.ops._C.<name>`."""
    folder = folder_of("vllm")
    libraries = [path for pattern in _LIBRARIES for path in sorted(folder.glob(pattern))]
    for library in libraries:
        if not hasattr(torch.ops._C, name):
            try:
                torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
            except OSError as problem:
                raise AdapterError(f"{problem}: {problem.__cause__}") from problem
    if not hasattr(torch.ops._C, name):
        searched = ", ".join(library.name for library in libraries) or "no compiled library"
        raise AdapterError(
            f"torch.ops._C.{name} has moved or was not built: {folder} has {searched}"
        )
    return getattr(torch.ops._C, name)
