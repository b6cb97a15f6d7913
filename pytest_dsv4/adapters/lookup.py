"""Finds an engine's code by looking for it, and says so plainly when it is not there."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_dsv4.core.errors import AdapterError


def folder_of(engine: str) -> Path:
    """Where the engine's package is, without importing it."""
    spec = importlib.util.find_spec(engine)
    if spec is None or spec.origin is None:
        raise AdapterError(f"{engine} is not installed")
    return Path(spec.origin).parent


def locate(name: str, *modules: str) -> Any:
    """`name` from the first of `modules` that has it."""
    for module in modules:
        try:
            found = getattr(importlib.import_module(module), name, None)
        except Exception as problem:
            missing = problem.name if isinstance(problem, ModuleNotFoundError) else None
            if missing and "." in missing and f"{module}.".startswith(f"{missing}."):
                continue
            text = f"{module} failed to import: {type(problem).__name__}: {problem}"
            raise AdapterError(text) from problem
        if found is not None:
            return found
    raise AdapterError(f"{name} has moved: it is not in {' or '.join(modules)}")


def locate_in_a_script(name: str, *modules: str) -> tuple[str, str]:
    """Looks at the files, since importing an engine takes many seconds."""
    for module in modules[:-1]:
        engine, _, path = module.replace(".", "/").partition("/")
        file = folder_of(engine) / f"{path}.py"
        if file.is_file() and name.encode() in file.read_bytes():
            return f"from {module} import {name}", name
    return f"from {modules[-1]} import {name}", name


def file_of(engine: str, name: str) -> str:
    if not (path := folder_of(engine) / name).is_file():
        raise AdapterError(f"{path.stem} has moved: there is no {path}")
    return str(path)


def file_in_a_script(engine: str, name: str) -> tuple[str, str]:
    return f"import {engine}", f"{engine}.__path__[0] + {'/' + name!r}"


def accepts(function: Callable[..., Any], *parameters: str) -> bool:
    return set(parameters) <= inspect.signature(function).parameters.keys()
