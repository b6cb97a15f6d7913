"""Turns what the user asked for into targets."""

from __future__ import annotations

import importlib.util
import pkgutil
from dataclasses import dataclass
from pathlib import Path

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.core.contracts import CONTROLS, REFERENCES
from pytest_dsv4.core.errors import BadInput, NoSuchModule, unknown
from pytest_dsv4.core.targets import ADAPTERS, Target
from pytest_dsv4.harness.process import loading
from pytest_dsv4.harness.process.messages import Declared
from pytest_dsv4.harness.process.worker import Executor

_OURS = {
    "reference": REFERENCES,
    "controls": CONTROLS,
    "variants": CONTROLS,
}


@dataclass(frozen=True)
class Request:
    """One value of `--dsv4-target`, or something that stands in for one."""

    text: str
    folder: Path
    """What a file name is relative to."""
    only_controls: bool = False

    @property
    def names_one_target(self) -> bool:
        return "/" in self.text if is_builtin(self.text) else "::" in self.text


def engines() -> list[str]:
    folders = importlib.import_module(ADAPTERS).__path__
    return sorted(module.name for module in pkgutil.iter_modules(folders) if module.ispkg)


def is_installed(engine: str) -> bool:
    """Looks without importing. A mere folder of that name, as at a checkout's root, is not it."""
    spec = importlib.util.find_spec(engine)
    return spec is not None and spec.origin is not None


def is_builtin(text: str) -> bool:
    return text.partition("/")[0] in (*_OURS, *engines()) and ".py" not in text


class Finder:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._declared: dict[str, Declared] = {}

    @property
    def clause_sources(self) -> list[str]:
        return [source for source, declared in self._declared.items() if declared.has_clauses]

    def files_of(self, source: str) -> list[str]:
        return self._declared[source].files

    def unknown(self, name: str, clause: str) -> str | None:
        """Why no source that was opened has this check, or None if one has."""
        try:
            contract = find_clause(clause).contract
            targets = (target for each in self._declared.values() for target in each.targets)
            named([target for target in targets if target.contract == contract], name)
        except BadInput as problem:
            return str(problem)
        return None

    def _discover(self, source: str) -> list[Target]:
        if source not in self._declared:
            self._declared[source] = self._executor.discover(source)
            if self._declared[source].has_clauses:  # their strategies run in this process
                loading.load_clauses(source)
        return self._declared[source].targets

    def find(self, request: Request) -> list[Target]:
        if is_builtin(request.text):
            return self._builtin(request.text)
        where, _, name = request.text.partition("::")
        source = self._file(where, request.folder) if where.endswith(".py") else self._module(where)
        targets = self._discover(source)
        if not targets and source not in self.clause_sources:
            raise BadInput(f'{where} declares no target; mark one with @dsv4.target("topk")')
        targets = named(targets, name) if name else targets
        return [target for target in targets if target.fault or not request.only_controls]

    def _builtin(self, text: str) -> list[Target]:
        family, _, name = text.partition("/")
        if family not in _OURS and not is_installed(family):
            raise BadInput(f"the target {text} needs {family}, which is not installed")
        declared = self._discover(_OURS.get(family, f"{ADAPTERS}.{family}"))
        targets = [target for target in declared if target.name.startswith(f"{family}/")]
        return named(targets, text) if name else targets

    def _file(self, text: str, folder: Path) -> str:
        path = (folder / Path(text).expanduser()).resolve()
        if not path.is_file():
            raise BadInput(f"the target file {path} does not exist")
        return str(path)

    def _module(self, text: str) -> str:
        try:
            if all(part.isidentifier() for part in text.split(".")):
                self._discover(text)
                return text
        except NoSuchModule:
            pass
        message = unknown("target", text, (*_OURS, *engines()))
        raise BadInput(f"{message}, one target (vllm/persistent), a module or a .py file")


def named(targets: list[Target], name: str) -> list[Target]:
    if found := [target for target in targets if target.name == name]:
        return found
    raise BadInput(unknown("target", name, dict.fromkeys(target.name for target in targets)))
