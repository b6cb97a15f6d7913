"""The limits under which a top-k clause has nothing to test."""

from __future__ import annotations

from pytest_dsv4.contracts.topk.limits import limits_of
from pytest_dsv4.core.clauses import Need, Scope


def bfloat16(scope: Scope) -> str | None:
    return None if "bfloat16" in limits_of(scope.target).dtypes else "does not take bfloat16"


def width_over(width: int) -> Need:
    def need(scope: Scope) -> str | None:
        most = limits_of(scope.target).max_width
        return None if most > width else f"declares max_width={most}"

    return need
