"""Digests of the code under test, which tell two copies of one version apart."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import pytest

from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.core.targets import Target
from pytest_dsv4.plugin.settings import short
from pytest_dsv4.plugin.sources import Finder, engines

_CODE = (".py", ".cu", ".cuh", ".cpp", ".h", ".hpp", ".inl", ".so")
_MOST_BYTES = 2**20  # of a file. A library has its build id in the first few


def digests_of(targets: Sequence[Target], finder: Finder, config: pytest.Config) -> dict[str, str]:
    """Of an engine's whole package, since it imports and compiles much of that only when called."""
    digests = {}
    for target in targets:
        engine, source = target.name.partition("/")[0], target.source
        if engine in engines() and source.startswith("pytest_dsv4.") and engine not in digests:
            files = (file for file in folder_of(engine).rglob("*") if file.suffix in _CODE)
            digests[engine] = _digest(files)
        elif not source.startswith("pytest_dsv4."):
            name = short(Path(source), config) if source.endswith(".py") else source
            digests[name] = digests.get(name) or _digest(map(Path, finder.files_of(source)))
    return digests


def _digest(files: Iterable[Path]) -> str:
    """Wherever they lie."""
    each = []
    for path in files:
        with contextlib.suppress(OSError), path.open("rb") as file:
            about = f"{path.name} {path.stat().st_size} ".encode(errors="replace")
            each.append(hashlib.sha256(about + file.read(_MOST_BYTES)).digest())
    return hashlib.sha256(b"".join(sorted(each))).hexdigest()[:12]
