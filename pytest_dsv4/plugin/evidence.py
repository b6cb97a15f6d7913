"""What lets a violation be repeated: made where it was found, and saved where the terminal is."""

from __future__ import annotations

import base64
import dataclasses
import re
import shlex
import shutil
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness import cpu
from pytest_dsv4.harness.process.worker import Executor
from pytest_dsv4.plugin.plan import Check
from pytest_dsv4.plugin.settings import short
from pytest_dsv4.plugin.sources import is_builtin
from pytest_dsv4.report import script, storage
from pytest_dsv4.report.cases import case_for, write_case
from pytest_dsv4.report.results import Result

_WRITER = "pytest_dsv4.scripts.direct:write"


def gather(
    check: Check, result: Result, config: pytest.Config, executor: Executor | None
) -> dict[str, Any]:
    """The sources that a command must name, and, given an executor, the script and its tensors."""

    def as_typed(source: str) -> str:
        return short(Path(source), config) if source.endswith(".py") else source

    clause = find_clause(check.clause)
    target = dataclasses.replace(check.target, source=as_typed(check.target.source), fault=None)
    clause = dataclasses.replace(clause, source=as_typed(clause.source))
    # A case file never names code to load, so the command does.
    builtin = is_builtin(target.name) and target.source.startswith("pytest_dsv4.")
    own = (target.name if builtin else target.source, clause.source)
    sources = [] if builtin and not clause.source else list(dict.fromkeys(filter(None, own)))
    if not executor:
        return {"sources": sources}
    parts = None if clause.source else _parts(target, result, config, executor)
    if not parts:
        return {"sources": sources, "script": script.replaying(result, sources)}
    tensors = base64.b64encode(parts.tensors).decode()  # a test report may be written as JSON
    return {"sources": sources, "script": script.calling(result, parts), "tensors": tensors}


def _parts(
    target: Target, result: Result, config: pytest.Config, executor: Executor
) -> script.Parts | None:
    # As the ini key `pythonpath` adds them. An environment inside the repository is not its code.
    own_folders = (short(Path(entry), config) for entry in sys.path if "-packages" not in entry)
    folders = [folder for folder in own_folders if folder != "." and not Path(folder).is_absolute()]
    case = case_for(result.clause, result.case)
    try:
        parts: script.Parts | None = executor.compute(_WRITER, target, case, result, folders)
    except BadInput:  # the target's files changed during the run; the verdict stands
        return None
    return parts


class Evidence:
    def __init__(self, config: pytest.Config, report: Path | None) -> None:
        self._config, self._report = config, report

    def save(self, result: Result, gathered: dict[str, Any]) -> None:
        """Fills in the result's `case_file`, `again` and `script_file`."""
        try:
            case_file = write_case(self._folder, result)
            if "script" in gathered:
                result.script_file = short(self._save_script(case_file, gathered), self._config)
        except OSError as problem:
            result.again = f"the case could not be saved: {problem}"
            return
        result.case_file = short(case_file, self._config)
        targets = (f"--dsv4-target={source}" for source in gathered["sources"])
        replay = f"--dsv4-replay={result.case_file}"
        result.again = shlex.join(["pytest", "-p", "pytest_dsv4", replay, *targets])

    def _save_script(self, case_file: Path, gathered: dict[str, Any]) -> Path:
        folder, text = self._folder.with_name("scripts"), gathered["script"]
        # Not test_*, or the host's next run would collect it.
        path = storage.write_text(folder / f"{re.sub(r'[.-]', '_', case_file.stem)}.py", text)
        if "tensors" not in gathered:
            shutil.copyfile(case_file, path.with_suffix(".json"))
        elif tensors := base64.b64decode(gathered["tensors"]):
            path.with_suffix(".pt").write_bytes(tensors)
        if f"from {script.CPU_FOLDER} import" in text:
            for module in Path(cpu.__file__).parent.glob("*.py"):
                storage.write_text(
                    folder / script.CPU_FOLDER / module.name, module.read_text("utf-8")
                )
        return path

    @cached_property
    def _folder(self) -> Path:
        if self._report:
            return self._report / "cases"
        if cache := getattr(self._config, "cache", None):
            return Path(cache.mkdir("dsv4"))
        return Path(tempfile.mkdtemp(prefix="dsv4-cases-"))
