"""The plain description of a target, which crosses processes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, TypeVar

from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.validation import require

Device = Literal["cpu", "cuda"]
K = TypeVar("K", bound="Keywords")


@dataclass(frozen=True)
class Keywords:
    """The keywords of `target` that every contract takes. A contract adds its own."""

    name: str | None = None
    devices: tuple[Device, ...] = ("cpu", "cuda")
    capturable: bool = True
    features: tuple[str, ...] | None = None
    requires: tuple[str, ...] = ()
    unavailable: str | None = None
    version: str | None = None
    path: str | None = None
    simulated: str | None = None

    def __post_init__(self) -> None:
        require(self.devices, "devices must not be empty")
        require(
            self.name is None or (self.name and self.name.isprintable() and "::" not in self.name),
            "name must be one line of text, with no '::'",
        )

    @classmethod
    def of(cls: type[K], target: Target) -> K:
        assert isinstance(target.keywords, cls)
        return target.keywords


@dataclass(frozen=True)
class Fault:
    """What makes a target a negative control."""

    clause: str
    """The clause that must catch it."""
    kinds: tuple[Kind, ...] = ("wrong",)
    stage: str | None = None
    """In a pipeline, the target that must be blamed."""
    timeout: float | None = None
    """A control that hangs ends by itself, so it needs a deadline shorter than that."""


@dataclass(frozen=True)
class Target:
    name: str
    contract: str
    inputs: frozenset[str]
    features: frozenset[str]
    keywords: Keywords
    code: str
    """The module and name of the function or class."""
    methods: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The inputs that each of `__init__`, `plan` and `__call__` names."""
    fault: Fault | None = None
    source: str = ""
    """The module or file in which it was found, under the name `attribute`."""
    attribute: str = ""
    stages: tuple[Target, ...] = ()
    """For a pipeline, the targets that it chains."""

    def declared(self) -> dict[str, object]:
        """The keywords that differ from their defaults."""
        values = {f: getattr(self.keywords, f.name) for f in dataclasses.fields(self.keywords)}
        return {field.name: value for field, value in values.items() if value != field.default}
