"""Turns what the user asked for into targets."""

from __future__ import annotations

import functools
import importlib.util
import pkgutil
from dataclasses import dataclass
from pathlib import Path

from pytest_dsv4.core.errors import BadInput, NoSuchModule, unknown
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness.worker import Executor

_ADAPTERS = "pytest_dsv4.adapters"
_OURS = {
    "reference": "pytest_dsv4.reference",
    "controls": "pytest_dsv4.controls",
    "variants": "pytest_dsv4.controls",
}


@dataclass(frozen=True)
class Request:
    """One value of `--dsv4-target`, or something that stands in for one."""

    text: str
    folder: Path
    """What a file name is relative to."""


def engines() -> list[str]:
    folders = importlib.import_module(_ADAPTERS).__path__
    return sorted(module.name for module in pkgutil.iter_modules(folders))


def is_installed(engine: str) -> bool:
    """Looks without importing. A mere folder of that name, as at a checkout's root, is not it."""
    spec = importlib.util.find_spec(engine)
    return spec is not None and spec.origin is not None


def is_builtin(text: str) -> bool:
    return text.partition("/")[0] in (*_OURS, *engines()) and ".py" not in text


class Finder:
    def __init__(self, executor: Executor) -> None:
        self._discover = functools.cache(executor.discover)

    def find(self, request: Request) -> list[Target]:
        if is_builtin(request.text):
            return self._builtin(request.text)
        where, _, name = request.text.partition("::")
        targets = self._in_file(where, request.folder) if where.endswith(".py") else None
        targets = self._in_module(where) if targets is None else targets
        if not targets:
            raise BadInput(f'{where} declares no target; mark one with @dsv4.target("topk")')
        return named(targets, name) if name else targets

    def _builtin(self, text: str) -> list[Target]:
        family, _, name = text.partition("/")
        if family not in _OURS and not is_installed(family):
            raise BadInput(f"the target {text} needs {family}, which is not installed")
        declared = self._discover(_OURS.get(family, f"{_ADAPTERS}.{family}"))
        targets = [target for target in declared if target.name.startswith(f"{family}/")]
        return named(targets, text) if name else targets

    def _in_file(self, text: str, folder: Path) -> list[Target]:
        path = (folder / Path(text).expanduser()).resolve()
        if not path.is_file():
            raise BadInput(f"the target file {path} does not exist")
        return self._discover(str(path))

    def _in_module(self, text: str) -> list[Target]:
        try:
            if all(part.isidentifier() for part in text.split(".")):
                return self._discover(text)
        except NoSuchModule:
            pass
        message = unknown("target", text, (*_OURS, *engines()))
        raise BadInput(f"{message}, one target (vllm/persistent), a module or a .py file")


def named(targets: list[Target], name: str) -> list[Target]:
    if found := [target for target in targets if target.name == name]:
        return found
    raise BadInput(unknown("target", name, dict.fromkeys(target.name for target in targets)))
