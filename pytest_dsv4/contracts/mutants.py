"""What controls and legal variants are made with: copies of a reference, with steps replaced."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from pytest_dsv4.core.declaring import declare, declared
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.pipelines import Pipeline, chain
from pytest_dsv4.core.targets import Fault


def control(
    contract: str,
    name: str,
    clause: str,
    *kinds: Kind,
    timeout: float | None = None,
    blames: str | None = None,
    **keywords: Any,
) -> Callable[[Any], Any]:
    fault = Fault(f"{contract}.{clause}", kinds or ("wrong",), blames, timeout)
    return _declare(contract, fault, name=f"controls/{name}", **keywords)


def chain_control(
    name: str, clause: str, stages: Sequence[object], blames: object, kind: Kind = "wrong"
) -> Pipeline:
    return chain(stages, f"controls/{name}", Fault(clause, (kind,), declared(blames).name))


def variant(contract: str, name: str, **keywords: Any) -> Callable[[Any], Any]:
    return _declare(contract, None, name=f"variants/{name}", **keywords)


def _declare(
    contract: str, fault: Fault | None, step: str = "", of: Any = None, **keywords: object
) -> Callable[[Any], Any]:
    """With a `step`, what is decorated replaces that step, and the target is a mutant `of`."""
    decorate = declare(contract, keywords, fault)
    return lambda code: decorate(mutant(of, **{step: code}) if step else code)


def mutant(original: Any, **steps: object) -> Any:
    """A reference's function or class, with these steps of its module replaced.

    The copy is made on first use: a worker imports every control of a contract, and runs one.
    """
    module, name = sys.modules[original.__module__], original.__name__
    copy = functools.cache(lambda: getattr(fresh_copy(module, steps), name))
    if inspect.isclass(original):
        return type(name, (original,), {"__new__": lambda _, *a, **k: copy()(*a, **k)})
    return functools.wraps(original, updated=())(lambda *a, **k: copy()(*a, **k))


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
