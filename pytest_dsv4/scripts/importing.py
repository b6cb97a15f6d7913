"""The lines with which a script imports a target from the user's own file or module."""

from __future__ import annotations

import keyword
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness.process import loading

_STAND_IN = """\
if not importlib.util.find_spec("pytest_dsv4"):  # the target's file needs it only to declare
    declare = lambda *args, **keywords: lambda code: code
    record = lambda context_lens, block_table=None: (context_lens, block_table)
    stand_in = mock.MagicMock(target=declare, control=declare, DecodeMetadata=record)
    sys.modules.update(dict.fromkeys({modules!r}, stand_in))"""
_FOR_CLAUSES = ("pytest_dsv4.strategies", "hypothesis.strategies")


def import_lines(
    target: Target, folders: Sequence[str], taken: Collection[str]
) -> tuple[list[str], str]:
    """Also the expression for the target after them. `taken` are the script's other names."""
    module, lines = target.source, []
    if not module.startswith("pytest_dsv4."):
        roots = [".", *folders]
        if module.endswith(".py"):
            root = loading.package_root(Path(module).absolute())
            parts = Path(module).absolute().relative_to(root).with_suffix("").parts
            roots.insert(0, str(root) if Path(module).is_absolute() else os.path.relpath(root))
            module = ".".join(parts).removesuffix(".__init__")
        text = Path(str(loading.load(target.source).__file__)).read_bytes()
        used = [name for name in _FOR_CLAUSES if b"strategies" in text and name in sys.modules]
        modules = sorted({"pytest_dsv4", *used, *(name.partition(".")[0] for name in used)})
        lines.append(f"sys.path[:0] = {list(dict.fromkeys(roots))!r}")
        lines += _STAND_IN.format(modules=modules).splitlines()
    name, bracket, index = target.attribute.partition("[")
    plain = all(p.isidentifier() and not keyword.iskeyword(p) for p in (*module.split("."), name))
    if plain and name not in taken:
        return [*lines, f"from {module} import {name}"], target.attribute
    lines.append(f"target = getattr(importlib.import_module({module!r}), {name!r}){bracket}{index}")
    return lines, "target"
