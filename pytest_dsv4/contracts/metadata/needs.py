"""The limits under which a metadata clause has nothing to test."""

from __future__ import annotations

from pytest_dsv4.contracts.metadata.limits import limits_of, ratios_of, takes_ragged
from pytest_dsv4.core.clauses import Scope


def padding(scope: Scope) -> str | None:
    return "declares pad_length=None" if limits_of(scope.target).pad_length is None else None


def ragged(scope: Scope) -> str | None:
    return None if takes_ragged(scope.target) else "does not take ragged batches"


def drafts(scope: Scope) -> str | None:
    return None if max(limits_of(scope.target).next_n) > 1 else "declares next_n=1"


def told_depth(scope: Scope) -> str | None:
    told = takes_ragged(scope.target) or "max_query_len" in scope.target.features
    return None if told else "does not take max_query_len"


def compression(scope: Scope) -> str | None:
    return None if max(ratios_of(scope.target)) > 1 else "does not take compress_ratio"


def long_contexts(scope: Scope) -> str | None:
    most = limits_of(scope.target).max_context
    return None if most > 65536 else f"declares max_context={most}"
