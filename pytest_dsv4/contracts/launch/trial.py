"""What a launch clause's body receives: the launches that one case led to."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_dsv4.contracts.launch import recording
from pytest_dsv4.contracts.launch.cases import LaunchCase
from pytest_dsv4.contracts.launch.limits import limits_of
from pytest_dsv4.core.errors import AdapterError, Violation
from pytest_dsv4.core.records import Launch
from pytest_dsv4.harness.run import accelerator
from pytest_dsv4.harness.run.subject import Subject


class LaunchTrial:
    def __init__(self, case: LaunchCase, subject: Subject) -> None:
        self.case = case
        self.keywords = limits_of(subject.target)
        device = subject.device
        if device.type != "cpu":  # the CPU lane can observe any
            accelerator.require_nvidia(device, "a PDL launch", 90 if case.arch >= 90 else 1)
        inputs = {
            **vars(case),
            "logits": torch.zeros(case.rows, case.experts, device=device),
            "bias": torch.zeros(case.experts, device=device),
            "device": device,
        }
        subject.simulated.add("the architecture that decides the launch was simulated")
        target = subject.start(inputs)
        with subject.running():
            target.plan(inputs)
            with recording.observed(device) as seen:
                returned = target(inputs)
        self._launches = _own_account(returned) or seen
        if not self._launches:
            raise AdapterError(
                "no Triton launch was seen; for other kernels, return a pytest_dsv4.Launch"
            )

    def expect_each(self, holds: Callable[[Launch], bool]) -> None:
        for launch in self._launches:
            if not holds(launch):
                parts = "-".join(name for name, on in launch._asdict().items() if on)
                raise Violation("wrong", f"it was launched {_describe(launch)}", parts or "plain")

    def expect_pdl(self, on: bool) -> None:
        """Of several launches, one with PDL is enough to count as on."""
        if any(launch.pdl for launch in self._launches) != on:
            state, symptom = ("with", "pdl-off") if on else ("without", "pdl-on")
            raise Violation("wrong", f"it should be launched {state} PDL, but it was not", symptom)


def _own_account(returned: object) -> list[Launch]:
    """Anything else, such as the router's own result, is of no interest."""
    if isinstance(returned, tuple) and [type(part) for part in returned] == [bool] * 3:
        return [Launch(*returned)]
    return []


def _describe(launch: Launch) -> str:
    attribute = "with" if launch.pdl else "without"
    waits = "waits" if launch.waits else "does not wait"
    signals = "signals" if launch.signals else "does not signal"
    return f"{attribute} the PDL attribute; the kernel {waits}, and {signals}"
