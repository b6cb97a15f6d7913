"""Hypothesis strategies, and the cases that they draw, for your own tests and clauses.

Importing this imports no torch. A case is frozen: vary one with `dataclasses.replace`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hypothesis.strategies import SearchStrategy

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.attention.cases import ExtraCache as AttentionExtraCache
from pytest_dsv4.contracts.attention.cases import Row as AttentionRow
from pytest_dsv4.contracts.compress.cases import Chunk as CompressChunk
from pytest_dsv4.contracts.compress.cases import CompressCase
from pytest_dsv4.contracts.compress.cases import Step as CompressStep
from pytest_dsv4.contracts.gather.cases import GatherCase
from pytest_dsv4.contracts.gather.cases import Request as GatherRequest
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.metadata.cases import Batch as MetadataBatch
from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.mhc.cases import MhcCase
from pytest_dsv4.contracts.mhc.cases import Parts as MhcParts
from pytest_dsv4.contracts.mhc.cases import Token as MhcToken
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.cases import Row as RouterRow
from pytest_dsv4.contracts.router.cases import Step as RouterStep
from pytest_dsv4.contracts.slots.cases import Request as SlotsRequest
from pytest_dsv4.contracts.slots.cases import SlotsCase
from pytest_dsv4.contracts.store.cases import Step as StoreStep
from pytest_dsv4.contracts.store.cases import StoreCase
from pytest_dsv4.contracts.topk.cases import Row as TopkRow
from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput, NotRun
from pytest_dsv4.core.targets import Device

__all__ = [
    "AttentionCase",
    "AttentionExtraCache",
    "AttentionRow",
    "CompressCase",
    "CompressChunk",
    "CompressStep",
    "GatherCase",
    "GatherRequest",
    "IndexerCase",
    "MetadataBatch",
    "MetadataCase",
    "MhcCase",
    "MhcParts",
    "MhcToken",
    "Pool",
    "RouterCase",
    "RouterRow",
    "RouterStep",
    "SlotsCase",
    "SlotsRequest",
    "StoreCase",
    "StoreStep",
    "TopkCase",
    "TopkRow",
    "cases",
    "like",
]


def cases(clause: str, target: object, device: Device = "cpu") -> SearchStrategy[Any]:
    """What `clause` generates for a declared target: within its limits, and sized for `device`."""
    scope, found = Scope(declared(target), device, "soak"), find_clause(clause)
    if found.contract != scope.target.contract:
        raise BadInput(f"{clause} is no clause for {scope.target.name}, a {scope.target.contract}")
    if reason := found.obstacle(scope):
        raise BadInput(f"{clause} has no cases for {scope.target.name}: {reason}")
    return found.cases(scope)


def like(
    clause: str, change: Callable[[Any], Any] = lambda case: case
) -> Callable[[Scope], SearchStrategy[Any]]:
    """The `cases` of a clause of your own: those of a built-in one, each put through `change`."""
    found = find_clause(clause)

    def strategy(scope: Scope) -> SearchStrategy[Any]:
        if reason := found.obstacle(scope):
            raise NotRun(reason)
        return found.cases(scope).map(change)

    return strategy
