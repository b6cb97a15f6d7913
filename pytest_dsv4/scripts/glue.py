"""An engine's adapter as a script holds it: its own lines, with plain imports of the engine."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch

from pytest_dsv4.adapters import lookup
from pytest_dsv4.adapters.vllm import library
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import AdapterError
from pytest_dsv4.core.targets import is_in_an_adapter
from pytest_dsv4.scripts.source import NotPlain, definition_of, lines_of, names_read_by

# For each way in which adapters reach an engine: the import and the expression that it comes to.
_LOOKUPS: dict[object, Callable[..., tuple[str, str]]] = {
    lookup.locate: lookup.locate_in_a_script,
    lookup.file_of: lookup.file_in_a_script,
    library.operator: library.operator_in_a_script,
}


class Glue:
    def __init__(self, target: Any, absent: Collection[str]) -> None:
        self.imports: list[str] = []
        self.definitions: list[list[str]] = []
        self._target, self._absent = target, absent
        self._named: set[str] = set()
        self._copy(target)

    def _copy(self, code: Any) -> None:
        names = {"torch": torch, **vars(sys.modules[code.__module__])}  # a lookup may come to it
        definition = definition_of(code, self._absent)
        if declaration(code):
            definition.decorator_list = []
        _Resolver({**names, "self": self._target}).visit(definition)
        for name in names_read_by(definition):
            if name in names and name not in self._named:
                self._named.add(name)
                self._provide(name, names[name])
        self.definitions.append(lines_of(definition))

    def _provide(self, name: str, value: Any) -> None:
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        if is_in_an_adapter(home) and hasattr(value, "__qualname__"):
            self._copy(value)
        elif (
            home.startswith("pytest_dsv4") or getattr(value, "__name__", "").split(".")[-1] != name
        ):
            raise NotPlain
        elif inspect.ismodule(value):
            package = home.rpartition(".")[0]
            self.imports.append(f"from {package} import {name}" if package else f"import {name}")
        else:
            self.imports.append(f"from {home} import {name}")


class _Resolver(ast.NodeTransformer):
    """Writes out constants, and each lookup whose arguments are constant."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names
        self._imports: list[str] = []

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._imports = self._imports, []
        self.generic_visit(node)
        node.body[:0] = ast.parse("\n".join(dict.fromkeys(self._imports))).body
        self._imports = outer
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if node.bases[1:]:  # `ImportError`, which stands for ours, cannot join another exception
            node.bases = [b for b in node.bases if ast.unparse(b) != AdapterError.__name__]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if written := _LOOKUPS.get(self._names.get(ast.unparse(node.func))):
            try:
                arguments = eval(ast.unparse(ast.Tuple(node.args)), self._names)
            except NameError:  # known only at run time, so the lookup itself is copied
                return self.generic_visit(node)
            line, expression = written(*arguments)
            self._imports.append(line)
            return ast.parse(expression, mode="eval").body
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = self._names.get(node.id)
        if value is AdapterError:
            return ast.Name("ImportError", ast.Load())
        if isinstance(value, str | int | tuple | dict) and not node.id.startswith("__"):
            return ast.parse(repr(value), mode="eval").body
        return node
