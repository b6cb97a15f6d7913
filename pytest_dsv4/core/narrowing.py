"""Keeps a target to one model's shapes, by tightening its limits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

from pytest_dsv4.core.contracts import find_contract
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
