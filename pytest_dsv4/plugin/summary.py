"""Gathers results where the terminal is, and writes the header, the table and the files."""

from __future__ import annotations

import datetime
import os
import shlex
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.plugin.plan import Plan
from pytest_dsv4.plugin.sources import is_builtin
from pytest_dsv4.report import files
from pytest_dsv4.report.message import printable
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.table import summary_lines

RESULT_ATTRIBUTE = "dsv4_result"


def prepare_folder(folder: Path | None) -> None:
    """Find out now, and not after the run, if the report cannot be written."""
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as problem:
            raise BadInput(f"cannot write a report to {folder}: {problem.strerror}") from None


class Summary:
    def __init__(self, config: pytest.Config, plan: Plan) -> None:
        self._config = config
        self._plan = plan
        self._checks = {(check.clause, check.target.name): check for check in plan.checks}
        self._found: dict[tuple[str, str], Result] = {}
        self._problems: list[str] = []
        self._report: Path | None = None

    def pytest_report_header(self) -> list[str]:
        targets = f"dsv4: targets {', '.join(self._plan.chosen)} ({self._plan.why})"
        return [printable(targets), f"dsv4: {self._conditions()}"]

    def _conditions(self) -> str:
        hardware, settings = self._plan.hardware, self._plan.settings
        libraries = ", ".join(f"{name} {hardware.versions[name]}" for name in ("torch", "triton"))
        pinned = "" if settings.pinned else ", no pinned examples"
        return (
            f"device {hardware.device} ({hardware.name}; {libraries}), "
            f"profile {settings.profile.name}, seed {settings.seed}{pinned}"
        )

    @pytest.hookimpl(tryfirst=True)  # others read the failure's text, which this completes
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if data := getattr(report, RESULT_ATTRIBUTE, None):
            result = self._found[data["clause"], data["target"]] = Result(**data)
            if result.outcome == "violation" and (report.failed or self._plan.settings.report):
                again = self._save_case(result)
                if report.failed:
                    report.longrepr = f"{report.longrepr}\n  again: {printable(again)}"

    def _save_case(self, result: Result) -> str:
        """Returns the command that repeats it."""
        try:
            result.case_file = self._short(files.write_case(self._case_folder, result))
        except OSError as problem:
            return f"the case could not be saved: {problem}"
        command = ["pytest", "-p", "pytest_dsv4", f"--dsv4-replay={result.case_file}"]
        if not is_builtin(result.target):
            # A case file never names code to load, so the command does.
            source = self._checks[result.clause, result.target].target.source
            source = self._short(Path(source)) if source.endswith(".py") else source
            command.append(f"--dsv4-target={source}")
        return shlex.join(command)

    @cached_property
    def _case_folder(self) -> Path:
        if report := self._plan.settings.report:
            return report / "cases"
        if cache := getattr(self._config, "cache", None):
            return Path(cache.mkdir("dsv4"))
        return Path(tempfile.mkdtemp(prefix="dsv4-cases-"))

    def _short(self, path: Path) -> str:
        here = self._config.invocation_params.dir
        return os.path.relpath(path, here) if path.is_relative_to(here) else str(path)

    def _results(self) -> list[Result]:
        return [self._found[key] for key in self._checks if key in self._found]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        options = self._config.option
        if options.collectonly or getattr(options, "setuponly", False):
            return
        cut_short = session.exitstatus == pytest.ExitCode.INTERRUPTED or session.shouldfail
        if not cut_short:
            self._problems += self._empty_requests()
        if folder := self._plan.settings.report:
            try:
                self._report = files.write_report(folder, self._environment(), self._results())
            except OSError as problem:
                self._problems.append(f"the report could not be written: {problem}")
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _empty_requests(self) -> Iterator[str]:
        results = self._results()
        checked = {result.target for result in results if result.checked}
        # The ini key stands for every run, some of which select only the host's own tests.
        if results or self._config.getoption("dsv4_target"):
            empty = [text for text, names in self._plan.must_check.items() if not names & checked]
            yield from (f"nothing was checked on {text}" for text in empty)
            if not checked and not empty:
                yield "nothing was checked"

    def _environment(self) -> dict[str, object]:
        hardware, settings = self._plan.hardware, self._plan.settings
        return {
            "device": hardware.device,
            "hardware": hardware.name,
            "versions": hardware.versions,
            "profile": settings.profile.name,
            "seed": settings.seed,
            "pinned": settings.pinned,
            "targets": list(self._plan.chosen),
            "command": shlex.join(["pytest", *map(str, self._config.invocation_params.args)]),
            "finished": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        }

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = self._results()
        if not results and not self._problems:
            return
        terminalreporter.write_sep("=", "dsv4 conformance")
        for line in summary_lines(results, self._config.get_terminal_writer().fullwidth):
            terminalreporter.write_line(line)
        cases = sum(result.cases for result in results)
        terminalreporter.write_line(f"{cases} cases on {self._conditions()}")
        if self._report:
            terminalreporter.write_line(f"report: {self._short(self._report)}")
        for problem in self._problems:
            terminalreporter.write_line(printable(f"FAILED: {problem}"), red=True, bold=True)
