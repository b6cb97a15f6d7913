"""Puts a case's conditions on memory around a target: fences, checked loads and poison."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pytest_dsv4.core.conditions import Conditions
from pytest_dsv4.harness.cpu import bounds
from pytest_dsv4.harness.run.allocations import Allocations
from pytest_dsv4.harness.run.guards import Fence
from pytest_dsv4.harness.run.subject import Subject


class Watch:
    def __init__(self, conditions: Conditions, subject: Subject) -> None:
        self._conditions, self._poisons = conditions, conditions.poison is not None
        self._slack: int = getattr(subject.target.keywords, "vector_bytes", 0)
        self.allocations = Allocations(conditions.poison or 0, subject.device, self._slack)

    def fence_of(self, buffer: str) -> Fence | None:
        side = self._conditions.fence_of(buffer)
        return side and Fence(side, self._conditions.alignment, self._slack)

    def over_a_replay(self) -> contextlib.AbstractContextManager[None]:
        return bounds.checking_loads(bool(self._conditions.fence) or self._poisons)

    @contextlib.contextmanager
    def over_a_call(self) -> Iterator[None]:
        with self.over_a_replay(), self.allocations if self._poisons else contextlib.nullcontext():
            yield
