"""What a router target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from pytest_dsv4.contracts.dtypes import ITEM_SIZE, Dtype
from pytest_dsv4.contracts.router.cases import (
    MAX_ROWS,
    MAX_SHARED,
    NON_FINITE,
    IndexType,
    RouterCase,
    View,
)
from pytest_dsv4.contracts.router.shapes import ShapeKeywords
from pytest_dsv4.core.clauses import Scope, feature
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require


@dataclass(frozen=True)
class RouterKeywords(ShapeKeywords):
    # Limits.
    dtypes: tuple[Dtype, ...] = ("float32", "bfloat16")
    bias_dtypes: tuple[Dtype, ...] = ("float32", "bfloat16")
    max_rows: int = 4096
    empty_batches: bool = True
    contiguous: bool = False
    views: tuple[View, ...] = get_args(View)
    alignment: int = 1
    non_finite: bool = True
    index_dtypes: tuple[IndexType, ...] = get_args(IndexType)
    table_dtypes: tuple[IndexType, ...] | None = None
    """None for `index_dtypes`."""
    mixed_indices: bool = True
    shared_experts: int | None = None
    """The one count that it takes, or that it appends without being told."""
    converted: bool = False
    # Claims.
    ties: Literal["lowest", "highest"] | None = None
    repeatable: bool = False
    produced_bias: bool = False
    id_dtypes: tuple[IndexType, ...] = get_args(IndexType)
    """Engines have expert kernels that read either."""

    WIDER: ClassVar[Mapping[str, Any]] = {"max_rows": MAX_ROWS}

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dtypes and self.bias_dtypes, "dtypes and bias_dtypes must not be empty")
        require(
            self.index_dtypes and self.id_dtypes, "index_dtypes and id_dtypes must not be empty"
        )
        require(self.index_types(), "table_dtypes must have a type that can go with index_dtypes")
        require(
            0 <= (self.shared_experts or 0) <= MAX_SHARED,
            f"shared_experts must be 0 to {MAX_SHARED}",
        )
        require(
            self.shared_experts != 0 or "shared_experts" not in self.requires,
            "it requires shared_experts, and declares 0 of them",
        )
        require(self.max_rows >= 1, "max_rows must be at least 1")
        require(self.alignment in [2**n for n in range(9)], "alignment must be 1, 2, 4 ... 256")
        require("pdl" not in self.requires, "pdl cannot be required: None leaves it to the target")
        require(self.capturable or not self.produced_bias, "produced_bias needs capturable=True")

    def takes(self, view: View) -> bool:
        return view in self.views and not self.contiguous

    def index_types(self, mixed: bool | None = None) -> list[tuple[IndexType, IndexType]]:
        """The types of token ids and table that it takes: all, or those that differ or do not."""
        tables = self.index_dtypes if self.table_dtypes is None else self.table_dtypes
        pairs = sorted(itertools.product(self.index_dtypes, tables))
        pairs = [(ids, table) for ids, table in pairs if ids == table or self.mixed_indices]
        return [(ids, table) for ids, table in pairs if mixed in (None, ids != table)]

    def granule(self, dtype: Dtype) -> int:
        """The number of logits that a row stride, if it leaves a gap, is a multiple of."""
        return max(1, self.alignment // ITEM_SIZE[dtype])


limits_of = RouterKeywords.of
widest_of = RouterKeywords.widest


def required(target: Target) -> set[str]:
    """A target that names the hash table and no bias cannot do without it."""
    only_hashes = "hash_table" in target.features and "bias" not in target.inputs
    return {*target.keywords.requires, *["hash_table"] * only_hashes}


def shared_counts(target: Target) -> tuple[int, ...]:
    """The numbers of shared experts that it is asked for, least first. The models have one."""
    if (declared := limits_of(target).shared_experts) is not None:
        return (declared,)
    if "shared_experts" in target.keywords.requires:
        return (1,)
    return (0, 1) if "shared_experts" in target.features else (0,)


def refusal(case: RouterCase, target: Target) -> str | None:
    limits = widest_of(target)
    kinds = {kind for s in case.steps for kind in (s.bias, *(row.logits for row in s.palette))}
    given = {"live_rows": case.padded, "packed": case.packed, "hash_table": bool(case.vocabulary)}
    any_count = limits.shared_experts is None and "shared_experts" in target.features
    shared = case.shared_experts
    breaches = {
        f"top {case.top_k} of {case.experts}": not limits.takes_shape(case.experts, case.top_k),
        f"{case.dtype} logits": case.dtype not in limits.dtypes,
        f"{case.index_dtype} token ids": case.vocabulary
        and case.index_dtype not in limits.index_dtypes,
        "{} token ids with an {} hash table".format(*case.index_types): case.vocabulary
        and case.index_types not in limits.index_types(),
        f"shared_experts={shared}": shared not in shared_counts(target)
        and not (shared and any_count),
        f"a {case.bias_dtype} bias": case.bias_dtype not in limits.bias_dtypes,
        f"{case.rows} rows": case.rows > limits.max_rows or not (case.rows or limits.empty_batches),
        **{f"a {view}": not limits.takes(view) for view in case.strides.views()},
        f"row stride {case.strides.row}": case.strides.row % limits.granule(case.dtype),
        "infinities or NaN": not limits.non_finite and (kinds & {*NON_FINITE} or case.nan_padding),
        **{name: on and name not in target.features for name, on in given.items()},
        **{f"a call without {name}": not given[name] for name in given if name in required(target)},
    }
    return first_breach(breaches)


def by_score(scope: Scope) -> str | None:
    return "routes only by hash" if "hash_table" in required(scope.target) else None


def by_both(scope: Scope) -> str | None:
    """The clauses on scores give a hash table only to a target that cannot do without."""
    reason = by_score(scope)
    return f"{reason}, so the other clauses check this" if reason else feature("hash_table")(scope)


def mixed_indices(scope: Scope) -> str | None:
    mixes = limits_of(scope.target).index_types(mixed=True)
    return None if mixes else "takes token ids and a hash table of one type only"


def shared(scope: Scope) -> str | None:
    return None if any(shared_counts(scope.target)) else "does not take shared_experts"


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
