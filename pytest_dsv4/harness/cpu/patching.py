"""Changes Triton's internals: all of a table, or none of it."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import triton

from .errors import CannotRepair

Patch = Callable[[Any], Any]
"""Given what Triton has under a name, returns what it is to have."""


def wrap(wrapper: Callable[..., Any]) -> Patch:
    return lambda original: lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def in_turn(*patches: Patch) -> Patch:
    """Each is given what the one before it made, so the last is outermost."""
    return lambda original: functools.reduce(lambda made, patch: patch(made), patches, original)


def replace(replacement: object) -> Patch:
    return lambda original: replacement


def keep(original: object) -> object:
    """For what the repairs only use."""
    return original


def apply(table: Mapping[str, Mapping[str, Patch]]) -> None:
    """The table is by owner, then by attribute. A name that ends in `?` may be absent."""
    found = [(*_find(path, name), table[path][name]) for path in table for name in table[path]]
    for owner, name, original, patch in found:
        setattr(owner, name, patch(original))


def _find(path: str, entry: str) -> tuple[object, str, object]:
    name = entry.removesuffix("?")
    try:
        owner = pkgutil.resolve_name(path)
        # Not `getattr`: every class inherits an `__init__`, and has its type's `__call__`.
        return owner, name, vars(owner)[name] if name == entry else vars(owner).get(name)
    except (ImportError, AttributeError, KeyError):
        raise CannotRepair(
            f"the CPU lane repairs {path}.{name}, which Triton {triton.__version__} does not have"
        ) from None
