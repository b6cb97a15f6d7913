"""What controls and legal variants are made with: copies of a reference, with steps replaced."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from pytest_dsv4.core.declaring import declare
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.targets import Fault

C = TypeVar("C", bound=Callable[..., Any])


def control(
    contract: str,
    name: str,
    clause: str,
    *kinds: Kind,
    timeout: float | None = None,
    blames: str | None = None,
    **keywords: object,
) -> Callable[[C], C]:
    fault = Fault(f"{contract}.{clause}", kinds or ("wrong",), blames, timeout)
    return declare(contract, {"name": f"controls/{name}", **keywords}, fault)


def variant(contract: str, name: str, **keywords: object) -> Callable[[C], C]:
    return declare(contract, {"name": f"variants/{name}", **keywords})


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
