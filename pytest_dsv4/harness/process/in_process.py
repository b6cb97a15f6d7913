"""Runs targets in the pytest process, for debuggers. Nothing survives a hang or a crash."""

from __future__ import annotations

import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_dsv4.core.contracts import Case
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.core.verdicts import Pending
from pytest_dsv4.harness.process.messages import Declared, Hardware
from pytest_dsv4.harness.process.service import Service
from pytest_dsv4.harness.run.activity import Reporter


class InProcess:
    def __init__(self, device: Device | None) -> None:
        sys.path.append(str(Path.cwd()))
        reporter = Reporter(lambda activity: None)
        device = device or Service(None, reporter).hardware().device
        self.service = Service(device, reporter, self._keep_frames)
        self.last_failure: TracebackType | None = None

    def _keep_frames(self, problem: BaseException) -> None:
        """Those of the first cause, so that `--pdb` opens in the target if it raised."""
        while problem.__cause__:
            problem = problem.__cause__
        self.last_failure = problem.__traceback__

    def hardware(self) -> Hardware:
        return self.service.hardware()

    def discover(self, source: str) -> Declared:
        return self.service.discover(source)

    def compute(self, function: str, *arguments: object) -> Any:
        return self.service.compute(function, *arguments)

    def start(self, target: Target, clause: str, case: Case, timeout: float) -> Pending:
        return lambda: self.service.judge(target, clause, case)

    def reset(self) -> None:
        """There is no fresher process to move to."""

    def close(self) -> None:
        """There is nothing to release."""
