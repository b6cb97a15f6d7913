"""Where the terminal is: takes in the results, and writes the header, the table and the files."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any
from unittest import mock

import pytest

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.validation import build
from pytest_dsv4.plugin import junit
from pytest_dsv4.plugin.evidence import Evidence
from pytest_dsv4.plugin.ids import test_id
from pytest_dsv4.plugin.outline import Outline
from pytest_dsv4.plugin.reporting import Pace, save_report
from pytest_dsv4.plugin.settings import Settings, short
from pytest_dsv4.plugin.tally import Tally
from pytest_dsv4.report.findings import findings_in
from pytest_dsv4.report.layout import spending
from pytest_dsv4.report.message import one_line, repeating
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.table import summary_lines

RESULT, EVIDENCE, OUTLINE = "dsv4_result", "dsv4_evidence", "dsv4_outline"
"""The attributes under which these ride on a test report."""

_LISTING_OPTIONS = (
    "collectonly",
    "setuponly",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


def runs_tests(config: pytest.Config) -> bool:
    return not any(getattr(config.option, name, False) for name in _LISTING_OPTIONS)


class Summary:
    def __init__(self, config: pytest.Config, settings: Settings, outline: Outline | None) -> None:
        """With remote workers there is no outline until the first of them sends its own."""
        self._config, self._settings = config, settings
        self._tally = outline and Tally(outline, settings)
        self._evidence = Evidence(config, settings.report)
        self._selected: Sequence[str] = ()
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._pace = Pace()

    def pytest_report_header(self) -> list[str]:
        if not self._tally:
            return [one_line(f"dsv4: each worker finds its targets and device; {self._budget()}")]
        outline = self._tally.outline
        targets = f"dsv4: targets {', '.join(outline.chosen)} ({outline.why})"
        return [one_line(targets), one_line(f"dsv4: {self._conditions(outline)}")]

    def _conditions(self, outline: Outline) -> str:
        libraries = ", ".join(f"{name} {outline.versions[name]}" for name in ("torch", "triton"))
        return f"device {outline.device} ({outline.hardware}; {libraries}), {self._budget()}"

    def _budget(self) -> str:
        pinned = "" if self._settings.pinned else ", no pinned examples"
        model = f", model {self._settings.model.name}" if self._settings.model else ""
        budget = f" and a budget of {self._settings.budget:g} s" if self._settings.budget else ""
        profile = f"profile {self._settings.profile.name}{budget}"
        return f"{profile}, seed {self._settings.seed}{pinned}{model}"

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = [item.nodeid for item in session.items]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._selected = ids

    @pytest.hookimpl(tryfirst=True)  # others read the failure's text, which this completes
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._tally and hasattr(report, OUTLINE):
            self._tally = Tally(build(Outline, getattr(report, OUTLINE)), self._settings)
        if not self._tally:
            return
        if hasattr(report, RESULT):
            self._tally.add(result := build(Result, getattr(report, RESULT)))
            if hasattr(report, EVIDENCE):
                self._evidence.save(result, getattr(report, EVIDENCE))
                if report.failed:
                    report.longrepr = f"{report.longrepr}{repeating(result)}"
            if not (self._settings.saved or self._settings.tensors):
                self._settings.last_failures.note(result)
            if self._pace.is_due(result.fails_run):
                self.save_so_far()
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            # xdist reports the test of a lost worker under no phase.
            in_a_phase = report.when in ("setup", "call", "teardown")
            cause = "a hook or a plugin failed" if in_a_phase else "a pytest worker was lost"
            self._tally.lose(report.nodeid, cause, crash.message if crash else report.longreprtext)
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else "xfailed"
            self._tally.skip(report.nodeid, f"left out by the host: {why}")

    def save_so_far(self) -> None:
        if self._tally and self._pace.unsaved:
            started = time.monotonic()
            with contextlib.suppress(OSError):  # the last attempt will say so
                self._save(self._tally, "the run was killed, or is still going")
            self._pace.saved(time.monotonic() - started)

    @pytest.hookimpl(tryfirst=True)  # before the JUnit XML is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        options, tally = self._config.option, self._tally
        if not runs_tests(self._config):
            return
        interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        if tally:
            if not (interrupted or session.shouldfail):
                resumed = any(getattr(options, name, False) for name in ("lf", "stepwise"))
                self._problems += tally.problems(bool(options.dsv4_target), resumed)
            self._write_files(tally, "the run was interrupted" if interrupted else "")
        elif options.dsv4_target or self._settings.expected:
            self._problems.append("nothing was checked")
        if self._problems:
            junit.add_failure(self._config, list(map(one_line, self._problems)))
            if session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_files(self, tally: Tally, why_partial: str) -> None:
        if path := self._settings.write_known:
            from pytest_dsv4.report.known_writing import update_known  # no other run needs tomlkit

            try:
                written, dropped = update_known(path, tally.finished())
                counts = f"{written} written, {dropped} dropped"
                self._notes.append(f"known failures: {short(path, self._config)} ({counts})")
            except (BadInput, OSError) as problem:
                self._problems.append(f"the known failures could not be written: {problem}")
        try:
            self._save(tally, why_partial)
        except OSError as problem:
            self._problems.append(f"the report could not be written: {problem}")
            return
        if partial := tally.partial(why_partial):
            self._notes.append(f"PARTIAL: {partial}")
        if folder := self._settings.report:
            self._notes.append(f"report: {short(folder / 'report.json', self._config)}, .md, .html")

    def _save(self, tally: Tally, why_partial: str) -> None:
        tally.select(self._selected)
        self._settings.last_failures.save(self._config)
        save_report(self._config, self._settings, tally, why_partial, *self._problems)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # around pytest's own, so that this ends the run
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        results = self._tally.finished() if self._tally else []
        in_full = self._config.option.verbose > 0
        with contextlib.nullcontext() if in_full else _one_message_each(terminalreporter, results):
            yield
        if not (results or self._problems or self._notes):
            return
        terminalreporter.write_sep("=", "dsv4 conformance")
        context = [*self._tally.coverage(), *self._tally.outline.shipped] if self._tally else []
        width = self._config.get_terminal_writer().fullwidth
        for line in summary_lines(results, context, width, in_full):
            terminalreporter.write_line(line)
        if self._tally:
            cases = sum(result.cases for result in results)
            conditions = self._conditions(self._tally.outline)
            terminalreporter.write_line(one_line(f"{cases} cases on {conditions}"))
        if self._settings.budget and results:
            terminalreporter.write_line(f"budget: {spending(results)}")
        for note in self._notes:
            terminalreporter.write_line(one_line(note))
        for problem in self._problems:
            terminalreporter.write_line(one_line(f"FAILED: {problem}"), red=True, bold=True)


@contextlib.contextmanager
def _one_message_each(reporter: Any, results: Sequence[Result]) -> Iterator[None]:
    """pytest prints one failure of each new finding. Its short summary still names every test."""
    findings = findings_in(results)
    shown = {id(each.lead) for each in findings if each.is_news}
    hidden = {
        test_id(r.clause, r.target) for f in findings for r in f.results if id(r) not in shown
    }
    every = reporter.getreports

    def without_repeats(name: str) -> list[Any]:
        return [each for each in every(name) if name != "failed" or each.nodeid not in hidden]

    with mock.patch.object(reporter, "getreports", without_repeats):
        yield
