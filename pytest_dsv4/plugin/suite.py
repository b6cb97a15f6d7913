"""The hooks that put the suite into a run. Under xdist they run on every worker."""

from __future__ import annotations

import dataclasses
import importlib
import pickle
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_dsv4.core.contracts import Device
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.harness.worker import Executor, Worker
from pytest_dsv4.plugin.ids import Selector
from pytest_dsv4.plugin.nodes import CheckItem, contract_nodes
from pytest_dsv4.plugin.options import Settings, read_settings
from pytest_dsv4.plugin.plan import Plan, make_plan
from pytest_dsv4.plugin.progress import Progress
from pytest_dsv4.plugin.runner import Runner
from pytest_dsv4.plugin.summary import RESULT_ATTRIBUTE, Summary, prepare_folder


class Suite:
    def __init__(
        self, config: pytest.Config, selectors: Sequence[Selector], host_args: list[str]
    ) -> None:
        self._config = config
        self._selectors = selectors
        self._host_args = host_args
        self._progress = Progress(config)
        self._plan: Plan
        self._executor: Executor

    @pytest.hookimpl(tryfirst=True)  # before xdist starts its workers, and before the header
    def pytest_sessionstart(self) -> None:
        try:
            if hasattr(self._config, "workerinput"):
                self._plan = pickle.loads(self._config.workerinput["dsv4_plan"])
                self._start_executor(self._plan.settings, self._plan.hardware.device)
            else:
                self._make_plan()
        except BadInput as problem:
            raise pytest.UsageError(f"dsv4: {problem}") from None

    def _make_plan(self) -> None:
        settings = read_settings(self._config)
        prepare_folder(settings.report)
        self._start_executor(settings, settings.device)
        self._plan = make_plan(self._config, settings, self._selectors, self._executor)
        self._config.pluginmanager.register(Summary(self._config, self._plan), "dsv4-summary")

    def _start_executor(self, settings: Settings, device: Device | None) -> None:
        if settings.in_process:
            # Imported late, since it brings torch into this process.
            module = importlib.import_module("pytest_dsv4.harness.in_process")
            self._executor = module.InProcess(device)
        else:
            self._executor = Worker(device, settings.load_timeout, self._progress.tick)
        self._config.add_cleanup(self._executor.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["dsv4_plan"] = pickle.dumps(self._plan)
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
            runner = Runner(self._plan, self._executor, self._progress)
            report.result.extend(contract_nodes(collector, self._plan.checks, runner))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CheckItem) and item.result and call.when == "call":
            setattr(report, RESULT_ATTRIBUTE, dataclasses.asdict(item.result))
        return report
