"""The `clause` decorator, and the conditions under which a clause runs."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.errors import BadInput, unknown
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.core.validation import require

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Level = Literal["required", "hardened", "claimed"]
LEVELS: dict[Level, str] = {
    "required": "input that a serving engine produces",
    "hardened": "input that only a fault upstream produces, or that its callers never send",
    "claimed": "runs where the target claims it",
}


@dataclass(frozen=True)
class Scope:
    """All that decides which cases a clause generates."""

    target: Target
    device: Device
    profile: str
    model: Model | None = None
    """If there is one, the target's limits are already kept to its shapes."""

    @property
    def on_gpu(self) -> bool:
        """Or on any other accelerator."""
        return self.device != "cpu"


Need = Callable[[Scope], "str | None"]
"""Gives the reason why a clause cannot run, or None if it can."""


@dataclass(frozen=True)
class Clause:
    id: str
    level: Level
    text: str
    """The rule, and after a blank line any notes."""
    body: Callable[[Any], None]
    cases: Callable[[Scope], SearchStrategy[Case]]
    pinned: Callable[[Scope], Iterable[Case]]
    needs: Sequence[Need]
    weight: float
    source: str = ""
    """For a user's own clause, the module or file in which it was found."""
    attribute: str = ""
    gpu_factor: float = 1
    """Scales `weight` on a GPU, for a clause whose cases cost little there."""

    @property
    def contract(self) -> str:
        return self.id.partition(".")[0]

    @property
    def rule(self) -> str:
        return " ".join(self.text.split("\n\n")[0].split())

    @property
    def sent_by(self) -> str:
        """The note that names a caller in an engine which sends such input, if there is one."""
        notes = (" ".join(note.split()) for note in self.text.split("\n\n"))
        return next((note for note in notes if note.startswith("Sent by ")), "")

    def level_on(self, target: Target) -> Level:
        unsent = self.level == "required" and self.id in target.keywords.hardened
        return "hardened" if unsent else self.level

    def obstacle(self, scope: Scope) -> str | None:
        """Why this clause cannot run in `scope`, or None."""
        keywords = scope.target.keywords
        if keywords.unavailable:
            return keywords.unavailable
        if not scope.target.runs_on(scope.device):
            return f"the target runs only on {' and '.join(keywords.devices)}"
        return next(filter(None, (need(scope) for need in self.needs)), None)


def clause(
    id: str,
    level: Level,
    *,
    cases: Callable[[Scope], SearchStrategy[Case]],
    pinned: Callable[[Scope], Iterable[Case]] = lambda scope: (),
    needs: Sequence[Need] = (),
    weight: float = 1,
) -> Callable[[Callable[[Any], None]], Clause]:
    """Declare one rule. The docstring's first paragraph states it, and the body checks it.

    The body runs in the worker, once for each case, and raises `Violation`.
    `weight` scales the profile's number of cases.
    """
    contract, _, name = str(id).partition(".")
    try:
        find_contract(contract)
        require(re.fullmatch(r"[\w-]+", name, re.ASCII), "an id looks like topk.my-rule")
        require(callable(cases), "cases takes a scope and returns a strategy, as `like(...)` does")
    except BadInput as problem:
        raise BadInput(f"clause {id}: {problem}") from None
    if level not in LEVELS:
        raise BadInput(f"clause {id}: {unknown('level', level, LEVELS)}")

    return lambda body: Clause(
        id, level, inspect.getdoc(body) or "", body, cases, pinned, needs, weight
    )


@functools.cache
def clauses_of(contract: str) -> dict[str, Clause]:
    """A contract's clauses by id: its own in the order written, then its `STANDARD` ones."""
    names = vars(importlib.import_module(f"pytest_dsv4.conformance.{contract}"))
    found = (*names.values(), *names.get("STANDARD", ()))
    return {each.id: each for each in found if isinstance(each, Clause)}


@functools.cache
def dump_clauses_of(contract: str) -> dict[str, Clause]:
    """Those that `--dsv4-tensors` runs, in place of the others."""
    return {each.id: each for each in find_contract(contract).dump_clauses()}


def find_clause(id: str) -> Clause:
    clauses = clauses_of(contract := find_contract(id.partition(".")[0]).name)
    if found := clauses.get(id) or dump_clauses_of(contract).get(id):
        return found
    raise BadInput(unknown("clause", id, clauses))


def register(own: Clause) -> None:
    """Add a user's clause to its contract's."""
    first = clauses_of(own.contract).setdefault(own.id, own)
    if first.body is not own.body:
        raise BadInput(f"the clause {own.id} exists already, in {first.source or 'the suite'}")


def feature(name: str) -> Need:
    """The target supports this optional input."""
    return lambda scope: None if name in scope.target.features else f"does not take {name}"


def takes(name: str) -> Need:
    """The target names this input."""
    return lambda scope: None if name in scope.target.inputs else f"does not take {name}"


def claims(keyword: str) -> Need:
    return lambda scope: (
        None if getattr(scope.target.keywords, keyword) else f"does not claim {keyword}"
    )


def allows(keyword: str) -> Need:
    """The target has not opted out with `keyword=False`."""
    return lambda scope: (
        None if getattr(scope.target.keywords, keyword) else f"declares {keyword}=False"
    )


def rows_over(count: int) -> Need:
    def need(scope: Scope) -> str | None:
        most = vars(scope.target.keywords.widest(scope.target))["max_rows"]
        return None if most > count else f"declares max_rows={most}"

    return need


def strided(scope: Scope) -> str | None:
    return "declares contiguous=True" if vars(scope.target.keywords)["contiguous"] else None


def graphs(scope: Scope) -> str | None:
    """The target can be captured: in a real graph on a GPU, in an emulated one on a CPU."""
    if {*scope.target.keywords.devices} == {"cpu"}:
        return "the target never runs on a GPU, and so never in a graph"
    return allows("capturable")(scope)


def gpu(scope: Scope) -> str | None:
    return None if scope.on_gpu else "needs a GPU"


def soak(scope: Scope) -> str | None:
    return None if scope.profile == "soak" else "runs only in the soak profile"
