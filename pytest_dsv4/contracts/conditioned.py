"""The cases and the bodies of the standard clauses that run a kernel under conditions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hypothesis.strategies import SearchStrategy

from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.core.clauses import Clause, Scope, clauses_of
from pytest_dsv4.core.conditions import ALLOCATORS, LOADS, Conditions, Load
from pytest_dsv4.core.errors import NotRun, Violation

if TYPE_CHECKING:
    from pytest_dsv4.contracts.oracles import Judged
    from pytest_dsv4.contracts.trial import Trial

# NaN and -1; then a huge float and a huge integer. Either may hide a fault that the other shows.
_POISONS = (0xFF, 0x7B)


def eagerly(trial: Any) -> None:
    for result in trial.eager():
        result.expect_right()


def in_a_graph(trial: Any) -> None:
    for result in trial.replayed():
        result.expect_right()


def fenced(drawing: Drawing) -> Conditions:
    return Conditions(fence=drawing.pick("end", "start", "end"))


def poisoned(drawing: Drawing) -> Conditions:
    return Conditions(poison=drawing.pick(*_POISONS))


@dataclass(frozen=True)
class Borrowed:
    """The cases of every clause that asks only for a right result, on input that engines send."""

    conditions: Callable[[Drawing], Conditions]
    tight: Callable[[Scope], SearchStrategy[Any]] | None = None
    """For half the eager cases, where the borrowed ones seldom reach the end of a buffer."""

    def __call__(self, scope: Scope) -> SearchStrategy[Any]:
        eager, captured = _lending(scope, eagerly), _lending(scope, in_a_graph)
        kinds = [eager, [self.tight(scope)]] if self.tight else [eager]

        def draw_case(drawing: Drawing) -> Any:
            graph = bool(captured) and drawing.pick(False, False, False, True)
            conditions = replace(self.conditions(drawing), graph=graph)
            if graph:  # to refuse an alignment would spoil the capture, and allow no second try
                conditions = replace(conditions, alignment=ALLOCATORS)
            lenders = captured if graph else drawing.pick(*kinds)
            case = drawing.draw(drawing.pick(*lenders))
            return replace(case, conditions=conditions)

        return drawn(draw_case)


def _lending(scope: Scope, body: object) -> Sequence[SearchStrategy[Any]]:
    def lends(clause: Clause) -> bool:
        is_sent = clause.level_on(scope.target) == "required" and not clause.source
        return clause.body is body and is_sent and not clause.obstacle(scope)

    return [each.cases(scope) for each in clauses_of(scope.target.contract).values() if lends(each)]


@dataclass(frozen=True)
class Loaded:
    cases: Callable[[Scope], SearchStrategy[Any]]
    calls: int = 16
    """Of each step. It must be 1 if a target keeps state from one to the next."""
    loads: tuple[Load, ...] = ("traffic", "sms")

    def __call__(self, scope: Scope) -> SearchStrategy[Any]:
        cases = self.cases(scope)

        def draw_case(drawing: Drawing) -> Any:
            conditions = Conditions(load=drawing.pick(*self.loads), calls=self.calls)
            return replace(drawing.draw(cases), conditions=conditions)

        return drawn(draw_case)


def unharmed(trial: Trial[Any, Any]) -> None:
    """A result that is wrong without the conditions too is left to the clause that lent it."""
    case, failure = trial.case, _failure_of(trial)
    if failure and trial.conditions.fence == "end":  # a target may rely on torch's alignment
        case = replace(case, conditions=replace(trial.conditions, alignment=ALLOCATORS))
        failure = _failure_of(trial.on(case))
    if not failure:
        return
    is_poisoned = trial.conditions.poison is not None
    benign = Conditions(poison=0 if is_poisoned else None, graph=trial.conditions.graph)
    if _failure_of(trial.on(replace(case, conditions=benign))) or not _failure_of(trial.on(case)):
        trial.subject.worked &= failure.kind != "exception"
        return
    if is_poisoned:
        failure.args = (f"{failure}. It is right if the memory that it allocates starts as 0",)
        failure.symptom = "uncleared"
    else:
        failure.args = (f"{failure}. It is right if its buffers lie inside larger ones",)
    raise failure


def _failure_of(trial: Trial[Any, Any]) -> Violation | None:
    try:
        (in_a_graph if trial.conditions.graph else eagerly)(trial)
    except Violation as violation:
        if trial.conditions.fence == "end" and "misaligned address" in str(violation):
            raise NotRun("it needs more alignment than an unmapped page leaves a buffer") from None
        if violation.kind not in ("wrong", "exception") or trial.subject.spoils_worker:
            raise
        return violation
    return None


def beside_load(trial: Trial[Any, Any]) -> None:
    load, calls = trial.conditions.load, trial.conditions.calls
    if not load:
        return eagerly(trial)
    for step in trial.steps:
        trial.buffers.stage(step)
        if calls > 1 and not step:
            trial.again().expect_right()  # a compile would outlast the load
        failures = list(_failures_among(trial.beside_load()))
        for first in failures[:1]:
            first.args = (f"{first} (in {len(failures)} of {calls} calls beside {LOADS[load]})",)
            first.failure_rate = len(failures) / calls
            raise first
    return None


def _failures_among(results: Iterable[Judged]) -> Iterator[Violation]:
    """The oracle is spared each result whose summary is that of one it has passed."""
    passed = None
    for result in results:
        summary = result.summary()
        if summary is None or passed is None or not summary.equal(passed):
            try:
                result.expect_right()
                passed = summary
            except Violation as failure:
                yield failure
