"""Keeps a target to one model's shapes, by tightening its limits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

from pytest_dsv4.core.clauses import Clause, Scope
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.errors import BadInput, NotRun
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.targets import Target

T = TypeVar("T")


def narrowed(target: Target, model: Model) -> Target:
    """Raises `NotRun` if the target takes none of the model's shapes."""
    try:
        limits: dict[str, Any] = dict(find_contract(target.contract).shapes_of(model, target))
        keywords = dataclasses.replace(target.keywords, **limits)
    except BadInput as problem:
        raise NotRun(f"the shapes of {model.name} cannot be generated: {problem}") from None
    return dataclasses.replace(
        target,
        keywords=keywords,
        stated=target.stated | limits.keys(),
        stages=tuple(narrowed(stage, model) for stage in target.stages),
    )


def among(values: Iterable[T], target: Target, keyword: str) -> tuple[T, ...]:
    """Those of a model's `values` that the target's own limit, if it declares one, allows."""
    values = tuple(dict.fromkeys(values))
    declared = getattr(target.keywords, keyword) if keyword in target.stated else None
    if taken := tuple(value for value in values if declared is None or value in declared):
        return taken
    raise NotRun(f"declares {keyword}={declared}, and the model has {values}")


def scope_for(clause: Clause, whole: Scope, model: Model | None) -> Scope:
    """Where the clause runs. Raises `NotRun` if it cannot."""
    if reason := clause.obstacle(whole):
        raise NotRun(reason)
    if model is None:
        return whole
    scope = dataclasses.replace(whole, target=narrowed(whole.target, model), model=model)
    if clause.obstacle(scope):
        raise NotRun(f"no shape of {model.name} calls for it")
    return scope


def opened_to(target: Target, case: Case) -> Target:
    """With each limit on a model's shapes that it left unsaid set to what `case` has."""
    own = find_contract(target.contract).shapes_in(case)
    unsaid: dict[str, Any] = {name: v for name, v in own.items() if name not in target.stated}
    return dataclasses.replace(
        target,
        keywords=dataclasses.replace(target.keywords, **unsaid),
        stated=target.stated | unsaid.keys(),
        stages=tuple(opened_to(stage, getattr(case, stage.contract)) for stage in target.stages),
    )
