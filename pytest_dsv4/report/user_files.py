"""Finds, without importing them, the user's files that use this package on a target's behalf."""

from __future__ import annotations

import ast
import importlib.machinery
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_dsv4.report.bundling import PACKAGE, path_of


def files_behind(source: str) -> list[Path]:
    """A file or a module, then what it imports that mentions the package. None for our own."""
    first = Path(source) if source.endswith(".py") else _module_file(source, [*sys.path, "."])
    files = [first.resolve()] if first else []
    for file in files:  # it grows
        for imported in _imported_by(file):
            if imported not in files and PACKAGE.encode() in imported.read_bytes():
                files.append(imported)
    return files


def _imported_by(file: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base, level = getattr(node, "module", None), getattr(node, "level", 0)
            names = [base, *(f"{base}.{each.name}" if base else each.name for each in node.names)]
            folders = [file.parents[level - 1]] if level else [file.parent, *sys.path, "."]
            found = (_module_file(name, list(map(str, folders))) for name in filter(None, names))
            yield from filter(None, found)


def _module_file(module: str, folders: list[str]) -> Path | None:
    spec = None
    for part in () if path_of(module) else module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        folders = list(spec.submodule_search_locations or ()) if spec else []
    origin = spec.origin if spec else None
    return Path(origin).resolve() if origin and origin.endswith(".py") else None
