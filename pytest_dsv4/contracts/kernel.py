"""A kernel contract as a declaration: its tensors, each with a role. Imports no torch.

The worker finds the rest by name, in the contract's folder:

    values.stage(case, step, staged)        writes one step's inputs
    values.stage_for_capture(...)           optional: those that an engine would capture on
    oracle.judge(call)                      gives what a clause makes its demands of
    oracle.may_write(case, step, staged)    optional: masks, for outputs written only in part
    assertions.assert_right, .known(call)   optional: the oracle as a script states it
    assertions.counted(call, rows)          optional: masks of the bits that a script compares
    dumped.case_of(saved), .NEEDS           optional: the call that saved tensors stand for
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal, NoReturn

from pytest_dsv4.contracts.conditioned import eagerly, in_a_graph
from pytest_dsv4.core.clauses import Clause, Need, Scope, graphs
from pytest_dsv4.core.conditions import conditions_of
from pytest_dsv4.core.contracts import Case, Contract
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.targets import Keywords, Target
from pytest_dsv4.core.validation import require

POISON = -0x5A5A5A5B
"""What an integer output holds before each call."""


@dataclass(frozen=True)
class Buffer:
    """A tensor that the target is given. Each function takes the case."""

    axes: str | Callable[[Any], str]
    """Attributes of the case, or numbers, as in "tokens heads 512"."""
    dtype: str | Callable[[Any], str]
    fill: float | Callable[[Any], float] = 0
    """Of its margins and gaps: what spoils a result if it is read, but cannot hang a kernel."""
    _: KW_ONLY
    strides: Callable[[Any], tuple[int, int]] | None = None
    """Of the first axis and of the last, or 0 for that of a contiguous tensor."""
    far_apart: bool = False
    """Whether a case can put its rows 2^31 elements apart."""
    when: Callable[[Any], object] = lambda case: True
    """In other cases the target gets None."""
    in_use: Callable[[Any, int], int] | None = None
    """For a case and a step, how many of its first rows the target gets."""
    rows_before: Callable[[Any], int] = lambda case: 0
    """Rows that the target gets ahead of these, and that hold nothing."""
    on_request: bool = False
    """Given, in every case, to a target that names it. It is no part of a case's digest."""


@dataclass(frozen=True, kw_only=True)
class Reads(Buffer):
    """Any write to it is a violation, unless the target declares that it `clobbers` it."""

    planned: bool | Callable[[Any], bool] = False
    """Written before a replay, where `plan` can read it. A function takes the keywords."""
    on_host: bool = False
    constant: bool = False
    """The same in every step, as a layer's weights are. A class's `__init__` may name it."""


@dataclass(frozen=True)
class Scratch(Reads):
    """The target's to overwrite. Before each call it holds what was staged."""


@dataclass(frozen=True)
class Writes(Buffer):
    """Holds `fill` before each call."""

    or_returned: bool = field(default=False, kw_only=True)
    """The target may leave it alone, and return those integers in a tensor of its own."""


@dataclass(frozen=True)
class Updates(Buffer):
    """Each step starts from what the step before left in it."""


@dataclass(frozen=True)
class Form:
    """What the kernel that reads a result needs of it. Each row must be contiguous."""

    dtypes: Callable[[Any], tuple[str, ...]]
    """Takes the keywords."""
    rows_apart: bool = False
    """Whether that kernel takes a stride between rows."""
    alignment: int = 1
    """Of each row, in bytes."""


@dataclass(frozen=True)
class Returns:
    """Read inside the graph, at the address that was captured.

    Where the target is given a buffer of the same name, that is the result instead.
    """

    axes: str | None
    """None for any shape."""
    numbers: Literal["floats", "integers"]
    optional: bool = False
    kept: bool = False
    """The target may keep its memory. Otherwise that is spoilt once it has been read."""
    form: Form | None = None
    when: Callable[[Any], object] = lambda case: True
    """In other cases it has no place among what the target returns."""


@dataclass(frozen=True)
class KernelKeywords(Keywords):
    """What the standard clauses ask of a target's declaration."""

    # Limits.
    max_rows: int = 2**31
    empty_batches: bool = True
    contiguous: bool = False
    converted: bool = False
    vector_bytes: int = 0
    # Claims.
    repeatable: bool = False
    independent_rows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_rows >= 1, "max_rows must be at least 1")
        require(0 <= self.vector_bytes <= 4096, "vector_bytes must be 0 to 4096")

    def takes_rows(self, count: int) -> bool:
        return count <= self.max_rows if count else self.empty_batches


@dataclass(frozen=True)
class Kernel:
    name: str
    case: type[Case]
    """A `KernelCase` that has `steps`: one call each, through the same buffers."""
    buffers: Mapping[str, Buffer]
    """Their order is part of a case's digest."""
    refusal: Callable[[Any, Target], str | None]
    _: KW_ONLY
    returns: Mapping[str, Returns] = field(default_factory=dict)
    fixed: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    """The other inputs, from the case."""
    stepwise: Mapping[str, Callable[[Any, int], object]] = field(default_factory=dict)
    """Those that depend on the step too. A graph is captured for each set of their values."""
    eager: Callable[[Any, int], bool] = lambda case, step: False
    """The steps that run eagerly even where the others are replayed, as a prefill does."""
    features: tuple[str, ...] = ()
    later: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    keywords: type[Keywords] = KernelKeywords
    shapes_of: Callable[[Model, Target], Mapping[str, object]] = lambda model, target: {}
    shapes_in: Callable[[Any], Mapping[str, object]] = lambda case: {}
    rows: str = "rows"
    """What a batch is made of."""
    row_inputs: tuple[str, ...] = ()
    """The buffers whose other rows should not matter to a row's result."""
    exact: bool = False
    """One result is right, so there is nothing to ask about its bits."""

    @property
    def returnable(self) -> list[str]:
        """The buffer, if there is one, that a target may return in place of writing it."""
        return [name for name, role in self.buffers.items() if getattr(role, "or_returned", False)]

    @property
    def constants(self) -> list[str]:
        return [name for name, role in self.buffers.items() if getattr(role, "constant", False)]

    def given(self, case: Case, features: Collection[str] = ()) -> dict[str, Buffer]:
        """The buffers that a target with these features gets for this case."""
        return {
            name: role
            for name, role in self.buffers.items()
            if (name in features if role.on_request else role.when(case))
        }

    def returned(self, case: Case) -> dict[str, Returns]:
        """The results of this case, in their order."""
        return {name: role for name, role in self.returns.items() if role.when(case)}

    def contract(self) -> Contract:
        fixed = (*self.fixed, "device")
        return Contract(
            name=self.name,
            inputs=(*self.buffers, *self.stepwise, *fixed),
            fixed_inputs=(*fixed, *self.constants),
            features=self.features,
            later=self.later,
            aliases=self.aliases,
            keywords=self.keywords,
            shapes_of=self.shapes_of,
            shapes_in=self.shapes_in,
            case=self.case,
            trial="pytest_dsv4.contracts.trial:Trial",
            refusal=self.refusal,
            suspects=self._each_fenced_alone,
            dump_clauses=self._dump_clauses,
        )

    def _dump_clauses(self) -> list[Clause]:
        def rule(name: str, text: str, body: Callable[[Any], None], *needs: Need) -> Clause:
            id = f"{self.name}.{name}"
            return Clause(id, "required", text, body, _no_cases, lambda scope: (), needs, weight=1)

        eager = "The saved call is right, and writes nothing but its results."
        replayed = "The saved call is right when a graph replays it."
        return [
            rule("tensors", eager, eagerly),
            rule("tensors-replayed", replayed, in_a_graph, graphs),
        ]

    def _each_fenced_alone(self, case: Any, target: Target) -> Iterator[Case]:
        conditions = conditions_of(case)
        if conditions.fence and not conditions.fenced:
            for name in filter(target.inputs.__contains__, self.given(case, target.features)):
                yield replace(case, conditions=replace(conditions, fenced=name))

    def part(self, name: str) -> Any:
        return _part(self.name, name)


def _no_cases(scope: Scope) -> NoReturn:
    raise BadInput("this clause generates no cases: it checks those of --dsv4-tensors")


@functools.cache
def _part(contract: str, name: str) -> Any:
    return importlib.import_module(f"{__package__}.{contract}.{name}")


@functools.cache
def find_kernel(contract: str) -> Kernel | None:
    """None for a chain, or for host logic."""
    return vars(importlib.import_module(f"{__package__}.{contract}")).get("KERNEL")


def dtype_name(role: Buffer, case: Case) -> str:
    return role.dtype(case) if callable(role.dtype) else role.dtype


def shape_of(axes: str | Callable[[Any], str], case: Case) -> tuple[int, ...]:
    names = (axes(case) if callable(axes) else axes).split()
    return tuple(int(name) if name.isdecimal() else attrgetter(name)(case) for name in names)
