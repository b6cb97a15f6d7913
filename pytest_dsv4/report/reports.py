"""A report: results, and the conditions of the run or runs that they come from."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.validation import build, loosen, require
from pytest_dsv4.report import storage
from pytest_dsv4.report.results import Result

REPORT_FORMAT = 1
MAX_REPORT_BYTES = 2**27

Environment = dict[str, Any]


@dataclass(frozen=True)
class Report:
    runs: dict[str, Environment]
    """By the label in each result's `run`. A report of one run has the one label ""."""
    results: list[Result]

    def document(self) -> dict[str, object]:
        environment = self.runs.get("", {"runs": self.runs})
        return {
            "format": REPORT_FORMAT,
            "environment": environment,
            "results": loosen(self.results),
        }


def read_report(path: Path) -> Report:
    """`path` is a `report.json`, or its folder."""
    path = path / "report.json" if path.is_dir() else path
    with storage.naming(f"report {path}"):
        document = storage.read_json(path, MAX_REPORT_BYTES)
        if not isinstance(document, dict) or "format" not in document:
            raise BadInput("it is not a report, which has format, environment and results")
        storage.check_format(document["format"], REPORT_FORMAT)
        environment, listed = document.get("environment"), document.get("results")
        if not isinstance(environment, dict) or not isinstance(listed, list):
            raise BadInput("it is not a report, which has format, environment and results")
        runs = environment.get("runs", {"": environment})
        whole = isinstance(runs, dict) and all(isinstance(run, dict) for run in runs.values())
        require(whole and runs, "environment.runs must name each run's environment")
        results = [_result(number, data) for number, data in enumerate(listed)]
        require({result.run for result in results} <= runs.keys(), "a result names no listed run")
        return Report(runs, results)


def _result(number: int, data: object) -> Result:
    names = {field.name for field in dataclasses.fields(Result)}
    if isinstance(data, dict):  # a later release may add keys to the same format
        data = {name: value for name, value in data.items() if name in names}
    with storage.naming(f"result {number}"):
        return build(Result, data)


def merge(reports: Mapping[str, Report]) -> Report:
    """Side by side, under these labels. The runs of a merged report keep their own."""
    runs: dict[str, Environment] = {}
    results = []
    for label, report in reports.items():
        for own, environment in report.runs.items():
            require((own or label) not in runs, f"two runs are labelled {own or label!r}")
            runs[own or label] = environment
        results += [dataclasses.replace(r, run=r.run or label) for r in report.results]
    return Report(runs, results)
