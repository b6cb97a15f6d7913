"""What one case came to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.pictures import Picture

Outcome = Literal["pass", "violation", "known", "not-run", "error"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    kind: Kind | None = None
    detail: str = ""
    """What was seen, or why nothing was."""
    output: str = ""
    """The end of what the worker printed meanwhile."""
    seconds: float = 0
    """Time inside the target, less loading and compiling."""
    stage: str | None = None
    """Who is to blame, where that is not the whole target."""
    pictures: tuple[Picture, ...] = ()
    simulated: tuple[str, ...] = ()
    spoils_worker: bool = False
    """The worker's CUDA state can no longer be trusted."""
    symptom: str | None = None
    idle: bool = False
    """The target was never given any work, as in a batch of no rows."""
    failure_rate: float | None = None
    loading: float = 0
    """Seconds spent on starting a worker, importing and compiling."""


Pending = Callable[[], Verdict]
"""Waits for the verdict on a case that has been started."""
