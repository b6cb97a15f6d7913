"""What lets a violation be repeated: made where it was found, and saved where the terminal is."""

from __future__ import annotations

import dataclasses
import os
import shlex
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.plugin.plan import Check
from pytest_dsv4.plugin.sources import is_builtin
from pytest_dsv4.report import script, storage
from pytest_dsv4.report.cases import case_for, write_case
from pytest_dsv4.report.results import Result


def short(path: Path, config: pytest.Config) -> str:
    here = config.invocation_params.dir
    return os.path.relpath(path, here) if path.is_relative_to(here) else str(path)


def gather(
    check: Check, result: Result, config: pytest.Config, with_script: bool
) -> dict[str, Any]:
    """The sources that a command must name, and the script's text."""

    def as_typed(source: str) -> str:
        return short(Path(source), config) if source.endswith(".py") else source

    clause = find_clause(check.clause)
    target = dataclasses.replace(check.target, source=as_typed(check.target.source), fault=None)
    clause = dataclasses.replace(clause, source=as_typed(clause.source))
    # A case file never names code to load, so the command does.
    builtin = is_builtin(target.name) and target.source.startswith("pytest_dsv4.")
    own = (target.name if builtin else target.source, clause.source)
    sources = [] if builtin and not clause.source else list(dict.fromkeys(filter(None, own)))
    if not with_script:
        return {"sources": sources}
    case = case_for(result.clause, result.case)
    # As the ini key `pythonpath` adds them. An environment inside the repository is not its code.
    own_folders = (short(Path(entry), config) for entry in sys.path if "-packages" not in entry)
    folders = [folder for folder in own_folders if folder != "." and not Path(folder).is_absolute()]
    try:
        return {"sources": sources, "script": script.render(result, target, clause, case, folders)}
    except (OSError, SyntaxError):  # the target's files changed during the run; the verdict stands
        return {"sources": sources}


class Evidence:
    def __init__(self, config: pytest.Config, report: Path | None) -> None:
        self._config, self._report = config, report

    def save(self, result: Result, gathered: dict[str, Any]) -> None:
        """Fills in the result's `case_file`, `again` and `script_file`."""
        try:
            case_file = write_case(self._folder, result)
            if text := gathered.get("script"):
                name = case_file.stem.replace(".", "_").replace("-", "_") + ".py"
                written = storage.write_text(self._folder.with_name("scripts") / name, text)
                result.script_file = short(written, self._config)
        except OSError as problem:
            result.again = f"the case could not be saved: {problem}"
            return
        result.case_file = short(case_file, self._config)
        targets = (f"--dsv4-target={source}" for source in gathered["sources"])
        replay = f"--dsv4-replay={result.case_file}"
        result.again = shlex.join(["pytest", "-p", "pytest_dsv4", replay, *targets])

    @cached_property
    def _folder(self) -> Path:
        if self._report:
            return self._report / "cases"
        if cache := getattr(self._config, "cache", None):
            return Path(cache.mkdir("dsv4"))
        return Path(tempfile.mkdtemp(prefix="dsv4-cases-"))
