"""What a contract declares, and how one is found by name."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_dsv4.core.errors import BadInput, unknown
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.targets import Keywords, Target

_PACKAGE = "pytest_dsv4.contracts"
# Sources of targets: the modules of these names, in every contract's folder.
REFERENCES = f"{_PACKAGE}:reference"
CONTROLS = f"{_PACKAGE}:controls,variants"


class Case(Protocol):
    """One input: a small frozen dataclass, which the worker expands to tensors."""

    def describe(self) -> str: ...

    def picture(self) -> Picture:
        """Of the batch, for a violation that left no result to draw."""


@dataclass(frozen=True)
class Contract:
    name: str
    keywords: type[Keywords]
    case: type[Case]
    trial: str
    """`module:class` of what a clause's body receives. Only the worker imports it."""
    refusal: Callable[[Any, Target], str | None]
    """Why a case is outside a target's limits, or None."""
    inputs: tuple[str, ...] = ()
    """What a target may name."""
    fixed_inputs: tuple[str, ...] = ()
    """The inputs that a class target's `__init__` may name."""
    features: tuple[str, ...] = ()
    """The optional inputs. Naming one turns its clauses on."""
    later: tuple[str, ...] = ()
    """The inputs that came after the contract's first release."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names by which a target may take an input, each with that input."""
    shapes_of: Callable[[Model, Target], Mapping[str, object]] = lambda model, target: {}
    """The limits that keep a target to one model's shapes."""
    shapes_in: Callable[[Any], Mapping[str, object]] = lambda case: {}
    """The limits that one case needs, of those that a model can widen."""
    surroundings: Callable[[Any, Target], AbstractContextManager[None]] | None = None
    """Entered for each case before the target is imported. Each clause then has a fresh worker."""
    suspects: Callable[[Any, Target], Iterable[Case]] = lambda case, target: ()
    """For a case that crashed: others that would each, if they crashed too, say why."""
    dump_clauses: Callable[[], Iterable[Any]] = tuple
    stages: tuple[str, ...] = ()
    """The contracts that it chains, if its targets are pipelines."""


@functools.cache  # asked several times for each case
def contract_names() -> tuple[str, ...]:
    folders = importlib.import_module(_PACKAGE).__path__
    return tuple(sorted(module.name for module in pkgutil.iter_modules(folders) if module.ispkg))


def find_contract(name: object) -> Contract:
    if name not in contract_names():
        raise BadInput(unknown("contract", name, contract_names()))
    namespace: Mapping[str, Contract] = vars(importlib.import_module(f"{_PACKAGE}.{name}"))
    return namespace["CONTRACT"]
