"""A line now and then during a long clause, so that a wait is never a mystery."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable

import pytest

from pytest_dsv4.report.message import printable

_EVERY_SECONDS = 15
_FIRST_WAIT_SECONDS = 4


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._label = "finding the targets"
        self._state: Callable[[], str] = lambda: "working"
        self._started = self._shown = time.monotonic()
        self._waiting_since: float | None = None

    def follow(self, label: str, state: Callable[[], str]) -> None:
        self._label, self._state = label, state
        self._started = self._shown = time.monotonic()
        self._waiting_since = None

    def tick(self, waiting: str | None) -> None:
        now = time.monotonic()
        self._waiting_since = (self._waiting_since or now) if waiting else None
        due = self._shown + _EVERY_SECONDS
        if self._waiting_since and self._shown <= self._waiting_since:
            due = min(due, self._waiting_since + _FIRST_WAIT_SECONDS)
        if now >= due:
            self._shown = now
            self._show(
                f"dsv4: {self._label}: {waiting or self._state()}, {now - self._started:.0f} s"
            )

    def _show(self, line: str) -> None:
        plugins = self._config.pluginmanager
        capture = plugins.get_plugin("capturemanager")
        terminal = plugins.get_plugin("terminalreporter")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            if hasattr(self._config, "workerinput"):  # xdist passes on only a worker's stderr
                print(f"\n{printable(line)}", file=sys.stderr, flush=True)
            elif terminal:
                own_line = "\n" if self._config.get_terminal_writer().width_of_current_line else ""
                terminal.write(f"{own_line}{printable(line)}\n", flush=True)
