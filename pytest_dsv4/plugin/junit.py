"""Puts the verdicts into pytest's JUnit XML."""

from __future__ import annotations

import pytest

from pytest_dsv4.report.message import one_line
from pytest_dsv4.report.results import Result


def properties(result: Result) -> list[tuple[str, object]]:
    """A failure alone would not tell a violation from an error, nor a CPU's pass from a GPU's."""
    names = ("outcome", "kind", "symptom", "level", "serves", "cases", "device", "hardware")
    values = {name: getattr(result, name) for name in names}
    values["simulated"] = "; ".join(result.simulated)
    return [(f"dsv4_{name}", one_line(str(value))) for name, value in values.items() if value]


def add_failure(config: pytest.Config, problems: list[str]) -> None:
    """What fails the run as a whole must not leave the XML green."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            test, text = ("dsv4::the run", ("dsv4", None, "the run")), "\n".join(problems)
            log = getattr(plugin, "pytest_runtest_logreport")  # noqa: B009 (it has no public type)
            log(pytest.TestReport(*test, {}, "failed", text, "call"))
            log(pytest.TestReport(*test, {}, "passed", None, "teardown"))
