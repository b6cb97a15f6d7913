"""The limits under which a router clause has nothing to test."""

from __future__ import annotations

from pytest_dsv4.contracts.router.case import View
from pytest_dsv4.contracts.router.limits import limits_of
from pytest_dsv4.core.clauses import Scope


def bfloat16(scope: Scope) -> str | None:
    limits = limits_of(scope.target)
    return None if "bfloat16" in limits.dtypes + limits.bias_dtypes else "does not take bfloat16"


def float32_bias(scope: Scope) -> str | None:
    taken = "float32" in limits_of(scope.target).bias_dtypes
    return None if taken else "does not take a float32 bias"


def odd_experts(scope: Scope) -> str | None:
    return None if limits_of(scope.target).odd_shapes() else "takes no odd number of experts"


def views_of(scope: Scope) -> list[View]:
    limits, packs = limits_of(scope.target), "packed" in scope.target.features
    return [v for v in limits.views if limits.takes(v) and (packs or v != "packed-stride")]


def strided(scope: Scope) -> str | None:
    return None if views_of(scope) else "takes no strided view"
