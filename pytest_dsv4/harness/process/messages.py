"""What the pytest process and the worker tell each other, besides verdicts."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import NamedTuple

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
    files: list[str]
    """Of the user's own code, which importing the source loaded."""


class Order(NamedTuple):
    """To judge a case."""

    check: bytes
    """The target, the clause's id and its source, pickled apart since they seldom change."""
    case: bytes
    follows: bool
    """It was sent ahead, and is void unless the case before it passes."""
