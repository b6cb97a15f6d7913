"""Keeps the report folder true to this run, from its first moment to its last."""

from __future__ import annotations

import contextlib
import datetime
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_dsv4.plugin.settings import Settings
from pytest_dsv4.plugin.tally import Tally
from pytest_dsv4.report.folder import write_report
from pytest_dsv4.report.reports import Environment, Report

_LEAST_SECONDS_APART = 10
_WORK_FOR_EACH_SAVE = 20  # times as long as the last save took


def replace_report(folder: Path, config: pytest.Config, *problems: str) -> None:
    """With one of no results, so that an earlier run's is never taken for this one's."""
    with contextlib.suppress(OSError):  # the last attempt will say so
        environment = _ending(config, "the run has checked nothing", problems)
        write_report(folder, Report({"": environment}, []))


def save_report(
    config: pytest.Config, settings: Settings, tally: Tally, why_partial: str, *problems: str
) -> None:
    outline = tally.outline
    environment = {
        "device": outline.device,
        "hardware": outline.hardware,
        "versions": outline.versions,
        "profile": settings.profile.name,
        "budget": settings.budget,
        "model": settings.model and settings.model.name,
        "coverage": tally.coverage(),
        "shipped": outline.shipped,
        "code": outline.code,
        "seed": settings.seed,
        "pinned": settings.pinned,
        "targets": outline.chosen,
        **_ending(config, tally.partial(why_partial), problems),
    }
    if settings.report:
        write_report(settings.report, Report({"": environment}, tally.results()))


def _ending(config: pytest.Config, partial: str | None, problems: Sequence[str]) -> Environment:
    return {
        "command": shlex.join(["pytest", *map(str, config.invocation_params.args)]),
        "finished": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "partial": partial,
        "problems": list(problems),
    }


class Pace:
    """When to save during a run, so that SIGKILL loses little and saving stays a small share."""

    def __init__(self) -> None:
        self.unsaved = False
        self._failures = 0
        self._next = 0.0

    def is_due(self, failed: bool) -> bool:
        """After one more result: now and then, and at the 1st, 2nd, 4th, 8th... failure."""
        self.unsaved = True
        self._failures += failed
        return (failed and self._failures.bit_count() == 1) or time.monotonic() > self._next

    def saved(self, seconds: float) -> None:
        self.unsaved = False
        self._next = time.monotonic() + max(_LEAST_SECONDS_APART, _WORK_FOR_EACH_SAVE * seconds)
