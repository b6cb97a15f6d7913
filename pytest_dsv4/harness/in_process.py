"""Runs targets in the pytest process, for debuggers. Nothing survives a hang or a crash."""

from __future__ import annotations

import sys
from pathlib import Path
from types import TracebackType

from pytest_dsv4.core.contracts import Case, Device
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.activity import Reporter
from pytest_dsv4.harness.messages import Declared, Hardware
from pytest_dsv4.harness.service import Service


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

    def fingerprint(self, contract: str, case: Case) -> str | None:
        return self.service.fingerprint(contract, case)

    def begin(self, target: Target, clause: str, case: Case) -> None:
        """Nothing runs beside this process."""

    def judge(self, target: Target, clause: str, case: Case, timeout: float) -> Verdict:
        return self.service.judge(target, clause, case)

    def reset(self) -> None:
        """There is no fresher process to move to."""

    def close(self) -> None:
        """There is nothing to release."""
