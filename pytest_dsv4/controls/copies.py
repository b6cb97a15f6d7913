"""Fresh copies of a reference module, with some of its steps replaced."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping
from types import ModuleType


def fresh_copy(module: ModuleType, steps: Mapping[str, object]) -> ModuleType:
    """Run `module`'s source again, and replace `steps` before any kernel is used.

    Patching the module itself would not do: Triton hashes a kernel once, and would go on
    running the reference's binary.
    """
    assert module.__spec__ is not None
    assert module.__spec__.loader is not None
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    for name, step in steps.items():
        getattr(copy, name)  # a step that has been renamed must not go unnoticed
        setattr(copy, name, step)
    return copy


def lazy_copy(module: ModuleType, steps: Mapping[str, object]) -> Callable[[], ModuleType]:
    """Made on first use: a worker imports every control of a contract, and runs one."""
    return functools.cache(lambda: fresh_copy(module, steps))
