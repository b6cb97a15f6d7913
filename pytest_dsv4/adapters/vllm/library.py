"""vLLM's compiled operators, opened without `import vllm`, which takes ten seconds or more.

A worker is replaced after each hang or crash, so that time would come out of every shrink.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.core.errors import AdapterError


@functools.cache
def operator(name: str, namespace: str = "_C") -> Any:
    """`torch.ops.<namespace>.<name>`."""
    folder, operators = folder_of("vllm"), getattr(torch.ops, namespace)
    stem = "_C" if namespace.startswith("_C_") else namespace  # one library has all of those
    patterns = (f"{stem}_stable_libtorch.*so", f"{stem}.*so")
    libraries = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    for library in libraries:
        if not hasattr(operators, name):
            try:
                torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
            except OSError as problem:
                raise AdapterError(f"{problem}: {problem.__cause__}") from problem
    if not hasattr(operators, name):
        searched = ", ".join(library.name for library in libraries) or "no compiled library"
        raise AdapterError(
            f"torch.ops.{namespace}.{name} has moved or was not built: {folder} has {searched}"
        )
    return getattr(operators, name)


def operator_in_a_script(name: str, namespace: str = "_C") -> tuple[str, str]:
    return "import vllm._custom_ops", f"torch.ops.{namespace}.{name}"
