"""What a gate clause's body receives: the gate's answer to one case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from pytest_dsv4.contracts.gate.cases import GateCase, bounded_at_least
from pytest_dsv4.contracts.gate.limits import limits_of
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.records import Backend
from pytest_dsv4.harness.run.subject import Subject


class GateTrial:
    def __init__(self, case: GateCase, subject: Subject) -> None:
        self.setting = limits_of(subject.target).setting
        self.without_device_lengths = [b for b in case.backends if not b.device_query_lengths]
        self.with_weak_graphs = [
            backend
            for backend in case.backends
            if backend.graph_support != "ALWAYS"
            and not bounded_at_least(backend, case.max_query_len)
        ]
        self._refusal: str | None = None
        self._on = False
        inputs = vars(case)
        gate = subject.start(inputs)
        try:
            with subject.running():
                gate.plan(inputs)
                self._on = bool(gate(inputs))
        except Violation as violation:
            if not isinstance(violation.__cause__, ValueError):
                raise
            self._refusal = str(violation.__cause__)

    def expect_on(self, on: bool) -> None:
        if self._refusal is not None or self._on != on:
            self._fail(f"be {'on' if on else 'off'}")

    def expect_refusal(self) -> None:
        if self._refusal is None:
            self._fail("raise ValueError")

    def expect_refusal_naming(self, backends: Sequence[Backend]) -> None:
        """At least one of them."""
        self.expect_refusal_saying(*(backend.name for backend in backends))

    def expect_refusal_saying(self, *any_of: str) -> None:
        self.expect_refusal()
        if not any(text in (self._refusal or "") for text in any_of):
            self._fail(f"name {' or '.join(any_of)}")

    def _fail(self, due: str) -> NoReturn:
        if self._refusal is not None:
            symptom, answer = "refuses", f"refused with {self._refusal[:500]!r}"
        elif self._on:
            symptom, answer = "turns-on", "turned the feature on"
        else:
            symptom, answer = "leaves-off", "left the feature off, with no error"
        raise Violation("wrong", f"it should {due}, but it {answer}", symptom)
