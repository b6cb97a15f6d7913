"""A chain contract as a declaration: kernels that feed one another in one graph. No torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_dsv4.core.contracts import Case, Contract, find_contract
from pytest_dsv4.core.targets import Keywords, Target


@dataclass(frozen=True)
class Link:
    """An output of one stage is an input of a later one, if the case gives it that input."""

    source: str
    output: str
    """Or several, with spaces between them."""
    stage: str
    input: str
    convert: Callable[..., Any] = lambda values, case: values
    """Takes each output, and the later stage's case."""
    when: Callable[[Any], bool] = lambda case: True
    """Takes the chain's case."""


@dataclass(frozen=True)
class Chain:
    name: str
    case: type[Case]
    """It holds each stage's case, under the name of that stage's contract."""
    stages: tuple[str, ...]
    links: tuple[Link, ...]

    def contract(self) -> Contract:
        return Contract(
            name=self.name,
            keywords=Keywords,
            case=self.case,
            trial="pytest_dsv4.contracts.chain_trial:ChainTrial",
            refusal=_refusal,
            stages=self.stages,
        )


def _refusal(case: Case, target: Target) -> str | None:
    each = (find_contract(s.contract).refusal(getattr(case, s.contract), s) for s in target.stages)
    return next(filter(None, each), None)
