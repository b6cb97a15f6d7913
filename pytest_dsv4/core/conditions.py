"""How a case is run: where its buffers lie, what fresh memory holds, and what runs beside it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from pytest_dsv4.core.validation import require

Side = Literal["end", "start"]
Load = Literal["traffic", "sms"]

MAX_CALLS = 1024
ALLOCATORS = 512
"""The alignment of a tensor that torch allocates on a GPU."""
LOADS: dict[Load, str] = {"traffic": "memory traffic", "sms": "a kernel that takes some SMs"}


@dataclass(frozen=True)
class Conditions:
    fence: Side | None = None
    """The side of each buffer that lies against an unmapped page."""
    fenced: str | None = None
    """The one buffer that does, if not all do."""
    alignment: int = 16
    """The least of a fenced buffer, in bytes."""
    poison: int | None = None
    """The byte that fills what the target allocates, and the guards around that."""
    graph: bool = False
    load: Load | None = None
    calls: int = 1
    """Of each step, beside the load."""

    def __post_init__(self) -> None:
        require(self.fence or not self.fenced, "fenced needs a fence")
        require(self.alignment in (16, ALLOCATORS), f"alignment must be 16 or {ALLOCATORS}")
        require(self.poison is None or 0 <= self.poison <= 255, "poison must be 0 to 255")
        require(1 <= self.calls <= MAX_CALLS, f"calls must be 1 to {MAX_CALLS}")

    def fence_of(self, buffer: str) -> Side | None:
        return self.fence if self.fenced in (None, buffer) else None

    def describe(self) -> str:
        parts = ["in a graph"] * self.graph
        if self.fence:
            which = self.fenced or "each buffer"
            parts.append(f"with the {self.fence} of {which} against an unmapped page")
        if self.poison is not None:
            parts.append(f"with each byte that it allocates at {self.poison:#04x}")
        if self.load:
            parts.append(f"{self.calls} times " * (self.calls > 1) + f"beside {LOADS[self.load]}")
        return ", ".join(parts)


@dataclass(frozen=True)
class KernelCase:
    """What every kernel's case has. Its conditions change no bit of its inputs."""

    conditions: Conditions | None = field(default=None, kw_only=True)


def conditions_of(case: object) -> Conditions:
    return getattr(case, "conditions", None) or Conditions()
