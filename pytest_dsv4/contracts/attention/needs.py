"""The limits under which an attention clause has nothing to test."""

from __future__ import annotations

from pytest_dsv4.contracts.attention.case import PADDED_HEADS
from pytest_dsv4.contracts.attention.limits import limits_of
from pytest_dsv4.core.clauses import Scope


def padded_heads(scope: Scope) -> str | None:
    taken = PADDED_HEADS in limits_of(scope.target).heads
    return None if taken else f"does not take {PADDED_HEADS} heads"


def native_heads(scope: Scope) -> str | None:
    taken = min(limits_of(scope.target).heads) < PADDED_HEADS
    return None if taken else f"does not take fewer than {PADDED_HEADS} heads"
