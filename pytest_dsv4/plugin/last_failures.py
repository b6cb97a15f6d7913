"""The case on which each check failed last, kept in pytest's cache for the next run to replay."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_dsv4.core.contracts import Case
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.cases import case_for
from pytest_dsv4.report.results import Result

_CACHE_KEY = "dsv4/last-failures"


class LastFailures:
    """Plain data, so that it can go to a worker on another machine."""

    def __init__(self, config: pytest.Config) -> None:
        self._cases = _stored(config)
        self._changes: dict[str, object] = {}

    def case_of(self, result: Result) -> Case | None:
        try:
            return case_for(result.clause, self._cases.get(_key(result)))
        except BadInput:  # there is none, or another release stored it
            return None

    def note(self, result: Result) -> None:
        if result.outcome == "violation" and not result.is_control:
            self._changes[_key(result)] = result.case
        elif result.checked and _key(result) in self._cases:
            self._changes.setdefault(_key(result), None)

    def save(self, config: pytest.Config) -> None:
        if self._changes and hasattr(config, "cache"):
            cases = {**_stored(config), **self._changes}  # another run may have added its own
            config.cache.set(_CACHE_KEY, {key: case for key, case in cases.items() if case})


def _stored(config: pytest.Config) -> dict[str, Any]:
    stored = config.cache.get(_CACHE_KEY, None) if hasattr(config, "cache") else None
    return stored if isinstance(stored, dict) else {}


def _key(result: Result) -> str:
    """A pass on a CPU does not clear what failed on a GPU."""
    return f"{result.clause}[{result.target}] on {result.device}"
