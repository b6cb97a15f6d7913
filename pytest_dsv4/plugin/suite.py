"""The hooks that put the suite into a run. Under xdist they run on every worker."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import pickle
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.targets import Device
from pytest_dsv4.core.validation import loosen, require
from pytest_dsv4.harness.process import loading
from pytest_dsv4.harness.process.worker import Executor, Worker
from pytest_dsv4.plugin import evidence, summary, termination
from pytest_dsv4.plugin.budget import Seat, Sharing
from pytest_dsv4.plugin.ids import Selector
from pytest_dsv4.plugin.nodes import CheckItem, Refusal, Running, contract_nodes, selected_checks
from pytest_dsv4.plugin.outline import outline_of
from pytest_dsv4.plugin.plan import Plan, make_plan
from pytest_dsv4.plugin.progress import Progress
from pytest_dsv4.plugin.reporting import replace_report
from pytest_dsv4.plugin.runner import Runner
from pytest_dsv4.plugin.settings import Settings, read_settings, report_folder


class Suite:
    def __init__(
        self, config: pytest.Config, selectors: Sequence[Selector], host_args: list[str]
    ) -> None:
        self._config = config
        self._selectors = selectors
        self._host_args = host_args
        self._progress = Progress(config)
        self._plan: Plan | None = None
        self._summary: summary.Summary | None = None
        self._refusal = ""
        self._owes_outline = False
        self._seat: Seat | None = None
        self._settings: Settings
        self._executor: Executor

    @pytest.hookimpl(tryfirst=True)  # before xdist starts its workers, and before the header
    def pytest_sessionstart(self) -> None:
        workerinput = getattr(self._config, "workerinput", None)
        try:
            if workerinput:
                self._start_as_xdist_worker(workerinput)
            else:
                self._start_at_the_terminal()
        except BadInput as problem:
            if not workerinput:
                raise pytest.UsageError(f"dsv4: {problem}") from None
            self._refusal = f"dsv4: {problem}"  # raised here, xdist would show only a crash

    def _start_at_the_terminal(self) -> None:
        config = self._config
        if not config.getoption("dsv4_in_process"):  # where a target may be stuck in native code
            held = contextlib.ExitStack()
            held.enter_context(termination.as_interrupt())
            config.add_cleanup(held.close)
        folder = report_folder(config) if summary.runs_tests(config) else None
        if folder:
            replace_report(folder, config)
        try:
            self._settings = read_settings(config)
            if self._settings.budget:
                require(not _has_remote_workers(config), "--dsv4-budget takes -n, not --tx")
                shared = tempfile.TemporaryDirectory(prefix="dsv4-budget-")
                config.add_cleanup(shared.cleanup)
                self._seat = Seat(Path(shared.name))
            if not _has_remote_workers(config):
                self._make_plan()
        except BadInput as problem:
            if folder:
                replace_report(folder, config, str(problem))
            raise
        outline = outline_of(self._plan) if self._plan else None
        self._summary = summary.Summary(config, self._settings, outline)
        config.pluginmanager.register(self._summary, "dsv4-summary")

    def _start_as_xdist_worker(self, workerinput: dict[str, Any]) -> None:
        """On another machine the files, the engines and the GPUs are its own to find."""
        self._settings, self._plan, seat = pickle.loads(workerinput["dsv4"])
        number = int("".join(filter(str.isdecimal, workerinput["workerid"])) or 0)
        count = workerinput["workercount"]
        self._seat = seat and Seat(seat.folder, number % count, count)
        self._owes_outline = self._plan is None
        if self._plan:
            self._start_executor(self._plan.hardware.device)
            for source in self._plan.clause_sources:
                loading.load_clauses(source)
        plan = self._plan or self._make_plan()
        if plan.hardware.gpus > 1 and isinstance(self._executor, Worker):
            self._executor.take_gpu(number, plan.hardware.gpus)
            self._plan = dataclasses.replace(plan, hardware=self._executor.hardware())

    def _make_plan(self) -> Plan:
        self._start_executor(self._settings.device)
        self._plan = make_plan(self._config, self._settings, self._selectors, self._executor)
        return self._plan

    def _start_executor(self, device: Device | None) -> None:
        if self._settings.in_process:
            # Imported late, since it brings torch into this process.
            module = importlib.import_module("pytest_dsv4.harness.process.in_process")
            self._executor = module.InProcess(device)
        else:
            self._executor = Worker(device, self._settings.load_timeout, self._progress.tick)
        self._config.add_cleanup(self._executor.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["dsv4"] = pickle.dumps((self._settings, self._plan, self._seat))
        if self._plan:
            self._executor.close()  # the controller runs no case

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._config.args = self._host_args
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            if self._refusal:
                report.result.append(Refusal.from_parent(collector, name="dsv4", why=self._refusal))
            elif self._plan:
                running = self._running(self._plan, collector)
                report.result.extend(contract_nodes(collector, self._plan.checks, running))
        return report

    def _running(self, plan: Plan, session: pytest.Session) -> Running:
        runner = Runner(plan, self._executor, self._progress)
        if not (self._seat and plan.settings.budget):
            return Running(runner.run, self._executor)
        selected = functools.partial(selected_checks, session)
        sharing = Sharing(runner, plan.settings.budget, self._seat, selected)
        return Running(sharing.run, self._executor)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if isinstance(item, CheckItem):
            # The target has a process of its own already, whose pipes pytest-forked would cut.
            with mock.patch.object(self._config.option, "forked", False, create=True):
                return (yield)
        if self._summary:
            self._summary.save_so_far()
        with termination.as_usual():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._owes_outline and self._plan:
            self._owes_outline = False
            setattr(report, summary.OUTLINE, loosen(outline_of(self._plan)))
        if isinstance(item, CheckItem) and (result := item.result) and call.when == "call":
            setattr(report, summary.RESULT, loosen(result))
            keeps = bool(self._settings.report)
            if result.outcome == "violation" and (report.failed or keeps):
                with_script = keeps and (report.failed or not result.is_control)
                executor = self._executor if with_script else None
                gathered = evidence.gather(item.check, result, self._config, executor)
                setattr(report, summary.EVIDENCE, gathered)
        return report


def _has_remote_workers(config: pytest.Config) -> bool:
    """Any that xdist does not start as a copy of this process, in this folder."""
    specs = config.getoption("tx", None) or ()
    distributes = config.getoption("dist", "no") != "no" and not config.option.collectonly
    return distributes and any(spec.rpartition("*")[2] != "popen" for spec in specs)
