"""The plain description of a target, which crosses processes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from packaging.version import Version

from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.validation import require

Device = str
"""A type of torch's, such as "cpu", "cuda" or "xpu"."""
Serves = Literal["default", "fallback", "other-model"]
K = TypeVar("K", bound="Keywords")

ADAPTERS = "pytest_dsv4.adapters"
UNTAGGED = Version("0.2")
"""An engine's build with no tag in sight gets a number below this, such as 0.0.0 or 0.1.dev1."""


def is_in_an_adapter(module: str) -> bool:
    """Of the built-in ones."""
    return module.startswith(f"{ADAPTERS}.")


def require_device(what: str, name: str) -> None:
    """Only a worker knows which types torch has, so this stops what can be none anywhere."""
    is_a_type = re.fullmatch("[a-z][a-z0-9_]*", name) and name not in ("gpu", "rocm", "nvidia")
    hint = "a device type of torch's, such as cpu, cuda (ROCm too) or xpu"
    require(is_a_type, f"{what} must be {hint}, got {name!r:.80}")


@dataclass(frozen=True)
class Keywords:
    """The keywords of `target` that every contract takes. A contract adds its own."""

    name: str | None = None
    devices: tuple[Device, ...] = ("cpu", "cuda")
    """Left unsaid, any other device too."""
    capturable: bool = True
    features: tuple[str, ...] | None = None
    requires: tuple[str, ...] = ()
    unavailable: str | None = None
    version: str | None = None
    path: str | None = None
    simulated: str | None = None
    serves: Serves | None = None
    hardened: tuple[str, ...] = ()
    """The `required` clauses whose input this target's own callers never send."""

    WIDER: ClassVar[Mapping[str, Any]] = {}
    """How far the clauses on engines' largest and smallest shapes go, past a limit's default."""

    def __post_init__(self) -> None:
        require(self.devices, "devices must not be empty")
        for device in self.devices:
            require_device("each of devices", device)
        require(
            self.name is None or (self.name and self.name.isprintable() and "::" not in self.name),
            "name must be one line of text, with no '::'",
        )

    @classmethod
    def of(cls: type[K], target: Target) -> K:
        assert isinstance(target.keywords, cls)
        return target.keywords

    @classmethod
    def widest(cls: type[K], target: Target) -> K:
        """With each limit that the target left unsaid as wide as it can be."""
        unsaid = {name: value for name, value in cls.WIDER.items() if name not in target.stated}
        return dataclasses.replace(cls.of(target), **unsaid)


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
    stated: frozenset[str] = frozenset()
    """The keywords that it gave, be it with their defaults."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Its parameters that go by another name than their input, each with that input."""

    def runs_on(self, device: Device) -> bool:
        if self.stages:
            return all(stage.runs_on(device) for stage in self.stages)
        return device in self.keywords.devices or "devices" not in self.stated

    def input_for(self, parameter: str) -> str:
        return dict(self.aliases).get(parameter, parameter)

    def declared(self) -> dict[str, object]:
        """The keywords that make a difference."""
        values = {f: getattr(self.keywords, f.name) for f in dataclasses.fields(self.keywords)}
        narrowing = self.stated & self.keywords.WIDER.keys()
        return {f.name: v for f, v in values.items() if v != f.default or f.name in narrowing}
