"""Makes another `flashinfer` the importable one for a while, and leaves no trace of it."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.machinery
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from pytest_dsv4.core.errors import BadInput, unknown

_PACKAGE = "flashinfer"
_STUBS = Path(__file__).parents[2] / "stubs"
_CACHED_FUNCTION = type(functools.cache(len))


def shapes() -> list[str]:
    return sorted(p.name for p in _STUBS.iterdir() if p.is_dir() and not p.name.startswith("_"))


def folder_of(shape: str) -> Path:
    if shape not in shapes():
        raise BadInput(unknown("FlashInfer stub", shape, shapes()))
    return _STUBS / shape


@contextlib.contextmanager
def flashinfer_from(folder: Path) -> Iterator[None]:
    """`import flashinfer` finds the package in `folder`, or nothing if there is none."""
    hidden = _take_flashinfer()
    before = set(sys.modules)
    finder = _Finder(folder)
    sys.meta_path.insert(0, finder)
    if not (folder / _PACKAGE).is_dir():
        sys.modules[_PACKAGE] = None  # type: ignore[assignment]
    _forget_answers()
    try:
        with _version_from(folder):
            yield
    finally:
        sys.meta_path.remove(finder)
        _forget_answers()
        _drop_holders(_take_flashinfer(), set(sys.modules) - before)
        sys.modules.update(hidden)


class _Finder:
    """Ahead of every other, since an editable install is not found through `sys.path`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _PACKAGE:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [str(self._folder)])


def _take_flashinfer() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]
    return {name: sys.modules.pop(name) for name in names}


def _forget_answers() -> None:
    """Clear the `functools` caches of each module whose source mentions FlashInfer."""
    for found in gc.get_objects():
        if type(found) is _CACHED_FUNCTION:
            code = getattr(found.__wrapped__, "__code__", None)
            if code and code.co_filename != __file__ and _mentions_flashinfer(code.co_filename):
                found.cache_clear()


@functools.cache
def _mentions_flashinfer(file: str) -> bool:
    try:
        return _PACKAGE.encode() in Path(file).read_bytes().lower()
    except OSError:
        return False


def _drop_holders(stub: dict[str, ModuleType], imported: set[str]) -> None:
    """Forget the modules that were imported meanwhile and took the stub, or something of it."""
    modules = list(filter(None, stub.values()))
    public = (value for m in modules for name, value in vars(m).items() if name[:2] != "__")
    parts = {id(part) for part in (*modules, *public) if _is_the_stubs_own(part)}
    for name in imported:
        module = sys.modules.get(name)
        if any(id(value) in parts for value in getattr(module, "__dict__", {}).values()):
            del sys.modules[name]
            parent, _, child = name.rpartition(".")
            vars(sys.modules.get(parent) or module).pop(child, None)


def _is_the_stubs_own(part: object) -> bool:
    """Not a small integer, nor something that the stub itself imported."""
    if isinstance(part, ModuleType):
        return part.__name__.startswith(_PACKAGE)
    return isinstance(part, frozenset) or getattr(part, "__module__", "").startswith(_PACKAGE)


def _version_from(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Code that asks `importlib.metadata` must not see the hidden release either."""
    init = folder / _PACKAGE / "__init__.py"
    original = importlib.metadata.Distribution.from_name

    def from_name(name: str) -> Any:
        if re.sub(r"[-_.]+", "-", name).lower() not in (_PACKAGE, "flashinfer-python"):
            return original(name)
        if not init.is_file():
            raise importlib.metadata.PackageNotFoundError(name)
        stated = re.search(r'__version__ = "(.+)"', init.read_text(encoding="utf-8"))
        version = stated[1] if stated else "0"
        return mock.Mock(version=version, metadata={"Name": name, "Version": version})

    return mock.patch.object(importlib.metadata.Distribution, "from_name", staticmethod(from_name))
