"""The clauses that a kernel has by its declaration. Each also checks that the result is right."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hypothesis.strategies import SearchStrategy

from pytest_dsv4.contracts import conditioned
from pytest_dsv4.contracts.conditioned import eagerly as eagerly
from pytest_dsv4.contracts.conditioned import in_a_graph as in_a_graph
from pytest_dsv4.contracts.kernel import Kernel
from pytest_dsv4.core.clauses import (
    Clause,
    Level,
    Need,
    Scope,
    allows,
    claims,
    clause,
    gpu,
    graphs,
    rows_over,
    strided,
)
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.cpu import refusing

if TYPE_CHECKING:
    from pytest_dsv4.contracts.trial import Trial

_REPEATS = 3
_TRIES_TO_SEE_IT_VARY = 32


@dataclass(frozen=True)
class Cases:
    """What a contract gives one standard clause."""

    cases: Callable[[Scope], SearchStrategy[Any]]
    pinned: Callable[[Scope], Iterable[Any]] = lambda scope: ()
    weight: float = 1
    limits: Sequence[Need] | None = None
    """In place of the usual, where the contract's keywords differ."""
    level: Level | None = None
    name: str | None = None
    sent_by: str | None = None
    """Who sends such input, if that is not every caller of the kernel."""
    text: str | None = None
    run: Callable[[Any], None] | None = None
    """With `text`, in place of the usual, where a batch's rows are not what the clause is about."""


def on_a_busy_stream(trial: Trial[Any, Any]) -> None:
    for result in trial.behind_a_slow_producer():
        result.expect_right()


def at_full_size(trial: Trial[Any, Any]) -> None:
    with refusing.no_launches("this size would take Triton's interpreter minutes"):
        eagerly(trial)


def on_rationed_memory(trial: Trial[Any, Any]) -> None:
    with trial.on_rationed_memory():
        eagerly(trial)


def _in_a_usable_form(trial: Trial[Any, Any]) -> None:
    for result in trial.eager():
        result.expect_right()
        trial.expect_usable()


def by_the_tie_rule(trial: Trial[Any, Any]) -> None:
    for result in trial.eager():
        result.expect_ties_to(trial.keywords.ties)


def right(results: Iterable[Any]) -> list[Any]:
    """Each is judged before the next step replaces its inputs."""
    return [result.expect_right() or result for result in results]


def each_matches(results: Iterable[Any], expected: Sequence[Any], how: str) -> None:
    for result, earlier in zip(results, expected, strict=True):
        result.expect_right()
        result.expect_same_bits(earlier, how)


def _repeats(trial: Trial[Any, Any]) -> None:
    for first in trial.eager():
        first.expect_right()
        for _ in range(_REPEATS):
            trial.again().expect_same_bits(first, "on the first call")


def _replays_match(trial: Trial[Any, Any]) -> None:
    eager = right(trial.eager())
    each_matches(trial.replayed(), eager, "when called eagerly")


def _rows_are_independent(trial: Trial[Any, Any]) -> None:
    kept = slice(trial.case.seed % 2, None, 2)
    call = trial.in_two_batches(kept)
    first = right(map(call, (0, 1)))
    try:
        first[1].expect_same_bits(first[0], "beside other rows", kept)
    except Violation as difference:
        if getattr(trial.keywords, "independent_rows", False):
            raise
        # A target that claims nothing may differ from call to call, for no row's sake.
        for which in random.Random(0).choices((0, 1), k=_TRIES_TO_SEE_IT_VARY):
            (again,) = right([call(which)])
            try:
                again.expect_same_bits(first[which], "", kept)
            except Violation:
                return
        raise Violation("wrong", str(difference), "follows-other-rows") from None


def _returning(names: Sequence[str]) -> Need:
    def need(scope: Scope) -> str | None:
        if given := sorted(scope.target.features & {*names}):
            return f"writes into {given[0]}, whose form is the caller's"
        return "declares converted=True" if vars(scope.target.keywords)["converted"] else None

    return need


@dataclass(frozen=True)
class _Standard:
    text: str
    body: Callable[[Any], None] = eagerly
    needs: Sequence[Need] = ()
    limits: Sequence[Need] = ()
    level: Level = "required"


_UNDER_CONDITIONS = {
    "bounds": _Standard(
        "Nothing is read or written outside a buffer, which may lie against an unmapped page.",
        conditioned.unharmed,
    ),
    "own-memory": _Standard(
        "What the target allocates is written before it is read, and is not overrun.",
        conditioned.unharmed,
    ),
    "under-load": _Standard(
        "Each call is right beside memory traffic, and beside a kernel that takes some of the SMs.",
        conditioned.beside_load,
        [gpu],
    ),
}


def _implied_by(kernel: Kernel) -> dict[str, _Standard]:
    rows, roles, repeatable = kernel.rows, kernel.buffers, claims("repeatable")
    views = ", ".join(f"`{name}`" for name, role in roles.items() if role.strides)
    implied = {
        "leaves-inputs": _Standard(
            "Nothing is written but the results: no input, no gap, nothing past a buffer's end."
        ),
        "reused-buffers": _Standard("A call is right whatever earlier calls left behind."),
        f"no-{rows}": _Standard(
            f"A batch of no {rows} gives a result of no {rows}, and no error.",
            limits=[allows("empty_batches")],
            level="hardened",
        ),
        "current-stream": _Standard(
            "The work is ordered on the current stream: after its producer, before its consumer.",
            on_a_busy_stream,
            [gpu],
        ),
        "graph-replay": _Standard(
            "A graph captured once is right on every replay, as its inputs change in place.",
            in_a_graph,
            [graphs],
        ),
    }
    implied |= _UNDER_CONDITIONS
    if views:
        text = f"A strided view is taken by its strides, which may be odd: {views}."
        implied["strides"] = _Standard(text, limits=[strided, rows_over(1)])
    if formed := [name for name, role in kernel.returns.items() if role.form]:
        text = "The next kernel can read the result as it is: its dtype, layout and alignment."
        implied["result-form"] = _Standard(text, _in_a_usable_form, [_returning(formed)])
    if any(role.far_apart for role in roles.values()):
        text = "Rows that start 2^31 elements or more into a buffer are right."
        implied["huge-offsets"] = _Standard(text, on_rationed_memory, (), [strided, rows_over(8)])
        text = "Rows that start 2^32 elements or more into a buffer are right."
        limits = [strided, rows_over(16)]
        implied["unsigned-offsets"] = _Standard(text, on_rationed_memory, (), limits, "hardened")
    if not kernel.exact:
        text = "The same input gives the same result, in every bit."
        implied["repeatable"] = _Standard(text, _repeats, [repeatable], level="claimed")
        text = "Each replay of a graph matches the eager call on the same input, in every bit."
        implied["replay-bits"] = _Standard(
            text, _replays_match, [repeatable, graphs], (), "claimed"
        )
        inputs = ", ".join(f"`{name}`" for name in kernel.row_inputs)
        text = f"What the other {rows} hold changes no bit of the result for one: {inputs}."
        limits = [claims("independent_rows"), rows_over(1)]
        implied["independent-rows"] = _Standard(text, _rows_are_independent, (), limits, "claimed")
    return implied


def standard_clauses(kernel: Kernel, given: Mapping[str, Cases], sent_by: str = "") -> list[Clause]:
    """None can be left out: `given` has the cases for each, in the order in which they run.

    Those that run under conditions borrow theirs. `sent_by` names the kernel's callers.
    """
    implied, given = _implied_by(kernel), dict(given)
    given.setdefault("bounds", Cases(conditioned.Borrowed(conditioned.fenced), weight=0.75))
    given.setdefault("own-memory", Cases(conditioned.Borrowed(conditioned.poisoned), weight=0.375))
    if stream := given.get("current-stream"):
        given.setdefault("under-load", Cases(conditioned.Loaded(stream.cases), weight=0.125))
    if given.keys() != implied.keys():
        raise TypeError(f"{kernel.name} needs cases for exactly these: {', '.join(implied)}")

    def text_of(name: str, own: Cases) -> str:
        caller = (own.level or implied[name].level) == "required" and (own.sent_by or sent_by)
        text = own.text or implied[name].text
        return f"{text}\n\nSent by {caller}." if caller else text

    return [
        rule(
            f"{kernel.name}.{own.name or name}",
            own.level or implied[name].level,
            text_of(name, own),
            run=own.run or implied[name].body,
            cases=own.cases,
            pinned=own.pinned,
            needs=[
                *implied[name].needs,
                *(implied[name].limits if own.limits is None else own.limits),
            ],
            weight=own.weight,
        )
        for name, own in given.items()
    ]


def rule(
    id: str,
    level: Level,
    text: str,
    run: Callable[[Any], None] = eagerly,
    gpu_factor: float = 1,
    **arguments: Any,
) -> Clause:
    """A clause with no body of its own: run in this way, each step is right."""
    made = clause(id, level, **arguments)(run)
    return replace(made, text=inspect.cleandoc(text), gpu_factor=gpu_factor)
