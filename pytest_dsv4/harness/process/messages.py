"""What the pytest process and the worker tell each other, besides cases and verdicts."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from pytest_dsv4.core.targets import Device, Target

DUMP_STACK = signal.SIGUSR2


@dataclass(frozen=True)
class Setup:
    device: Device | None
    environment: dict[str, str]
    folder: str
    path: list[str]


@dataclass(frozen=True)
class Hardware:
    device: Device
    name: str
    versions: dict[str, str]
    gpus: int = 0
    """How many are visible."""
    platform: str | None = None
    """The family for which engines choose their kernels, such as sm90 or rocm."""


@dataclass(frozen=True)
class Declared:
    targets: list[Target]
    has_clauses: bool
