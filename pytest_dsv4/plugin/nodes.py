"""The suite's place in pytest's tree. Not test functions, so the host's fixtures stay out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.harness.process.worker import Executor
from pytest_dsv4.plugin import junit
from pytest_dsv4.plugin.ids import module_id, test_id
from pytest_dsv4.plugin.plan import Check
from pytest_dsv4.report.message import failure_message, one_line
from pytest_dsv4.report.results import Result


class Running(NamedTuple):
    run: Callable[[Check], Result]
    executor: Executor


class CheckFailed(Exception):
    """Its text is the whole report."""


class Refusal(pytest.Collector):
    """How an xdist worker says that it could make no plan."""

    def __init__(self, *, why: str, **kwargs: Any) -> None:
        super().__init__(nodeid="dsv4", **kwargs)
        self._why = why

    def collect(self) -> Iterator[pytest.Item]:
        raise self.CollectError(self._why)


class ContractNode(pytest.Collector):
    def __init__(self, *, checks: Sequence[Check], runner: Running, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._checks, self._runner = checks, runner

    def collect(self) -> Iterator[pytest.Item]:
        for check in self._checks:
            name = f"{check.clause}[{check.target.name}]"
            # Spelt out, or pytest 9's --lf would not know the id when it reads it back.
            nodeid = test_id(check.clause, check.target.name)
            yield CheckItem.from_parent(
                self, name=name, nodeid=nodeid, check=check, runner=self._runner
            )


class CheckItem(pytest.Item):
    def __init__(self, *, check: Check, runner: Running, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.check, self._runner = check, runner
        self.result: Result | None = None
        contract = check.target.contract
        for marker in ("dsv4", contract, find_clause(check.clause).level_on(check.target)):
            self.add_marker(marker)
        if check.as_control:
            self.add_marker("control")
        elif check.target.name.startswith("variants/"):
            self.add_marker("variant")
        if self.config.pluginmanager.has_plugin("timeout"):
            # Each call has its own deadline, and pytest-timeout's would cut a search short.
            self.add_marker(pytest.mark.timeout(0), append=False)

    def runtest(self) -> None:
        # Where a plugin runs a failed test again, a violation stands: most races pass on a retry.
        if self.result is None or self.result.outcome != "violation":
            self.result = self._runner.run(self.check)
        result = self.result
        others = [pair for pair in self.user_properties if not pair[0].startswith("dsv4_")]
        self.user_properties[:] = others + junit.properties(result)
        if result.fails_run:
            failure = CheckFailed(failure_message(result))
            raise failure.with_traceback(self._runner.executor.last_failure)
        if result.outcome == "not-run":
            raise pytest.skip.Exception(one_line(result.detail), _use_item_location=True)
        if result.outcome == "known":
            pytest.xfail(one_line(f"known: {result.reason}"))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CheckFailed):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        # With the bare name here, -v would print the id with its dot turned into "::".
        return self.path, 0, f"dsv4 {self.name}"


def contract_nodes(
    session: pytest.Session, checks: Sequence[Check], runner: Running
) -> Iterator[ContractNode]:
    for contract in dict.fromkeys(check.target.contract for check in checks):
        nodeid = module_id(contract)
        yield ContractNode.from_parent(
            session,
            name=nodeid,
            nodeid=nodeid,
            path=session.config.rootpath / nodeid,
            checks=[check for check in checks if check.target.contract == contract],
            runner=runner,
        )


def selected_checks(session: pytest.Session) -> list[Check]:
    """Less those that the host's markers may keep from running."""
    items = (item for item in session.items if isinstance(item, CheckItem))
    unsure = ("skip", "skipif", "xfail")
    return [item.check for item in items if not any(map(item.get_closest_marker, unsure))]
