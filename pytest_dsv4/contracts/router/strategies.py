"""Strategies for whole router cases."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import get_args

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.router import rows
from pytest_dsv4.contracts.router.cases import (
    NON_FINITE,
    Bias,
    IndexType,
    RouterCase,
    Row,
    Step,
    Strides,
)
from pytest_dsv4.contracts.router.limits import (
    limits_of,
    refusal,
    required,
    shared_counts,
    strided,
    views_of,
    widest_of,
)
from pytest_dsv4.contracts.router.rows import Room, RowKind
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.core.clauses import Scope, rows_over

# Dense where decode batches are, and where launch policies change.
_GPU_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 8, 9, 16, 17, 33, 64, 257)
_CPU_ROWS = (1, 2, 3, 6, 8, 9)
_VOCABULARY = 129280

BENIGN = one_of(rows.distinct, rows.noise)


@dataclass(frozen=True)
class Batches:
    """Cases whose every step holds at least one row of the kind under test.

    Each mix of shape, types, features and strides can cost a compile, so a clause varies few.
    """

    kind: RowKind
    biases: tuple[Bias, ...] = ("zero", "noise")
    beside: RowKind = BENIGN
    steps: tuple[int, ...] = (1,)
    row_counts: tuple[int, ...] = _GPU_ROWS
    cpu_row_counts: tuple[int, ...] = _CPU_ROWS
    scales: tuple[float, ...] = ()
    odd: bool = False
    bfloat16: bool = False
    """At least one of the logits and the bias."""
    any_dtypes: bool = False
    strided: bool = False
    padded: bool = False
    packed: bool = False
    any_features: bool = False
    """Sometimes give `live_rows`, `packed` or a hash table, to a target that takes them."""
    hashed: bool | None = None
    """Whether there is always a hash table, or never."""
    mixed: bool = False
    """The token ids and the hash table differ in type."""
    wild: bool = False
    """There are padded rows, and their token ids lie outside the hash table."""
    shared: bool = False
    plain_softplus: bool = False
    wide: bool = False
    """Goes past the default of `max_rows`, if the target leaves it unsaid."""

    def __call__(self, scope: Scope) -> st.SearchStrategy[RouterCase]:
        return drawn(lambda drawing: self.draw_case(drawing, scope))

    def draw_case(self, drawing: Drawing, scope: Scope) -> RouterCase:
        limits = (widest_of if self.wide else limits_of)(scope.target)

        def wanted(feature: str) -> bool:
            optional = self.any_features and feature in scope.target.features
            return feature in required(scope.target) or (optional and drawing.pick(False, True))

        shapes = limits.odd_shapes() if self.odd else limits.usual_shapes()
        room = Room(drawing.choices, *drawing.pick(*shapes[: 1 if self.strided else None]))
        counts = self.row_counts if scope.on_gpu else self.cpu_row_counts
        count = min(room.pick(*counts), limits.max_rows)
        padded = self.padded or wanted("live_rows")
        dtype, bias_dtype = self._draw_dtypes(room, scope)
        usual_scales = (scope.model.scale,) if scope.model else (1.5, 2.5, 1.0)
        case = RouterCase(
            rows=count,
            experts=room.experts,
            top_k=room.top_k,
            steps=tuple(
                self._draw_step(room, count, padded) for _ in range(room.pick(*self.steps))
            ),
            scale=room.pick(*(self.scales or usual_scales)),
            dtype=dtype,
            bias_dtype=bias_dtype,
            packed=self.packed or wanted("packed"),
            nan_padding=self.padded and limits.non_finite and room.pick(False, True),
            seed=room.below(256),
            shared_experts=shared_counts(scope.target)[-1 if self.shared else 0],
            plain_softplus=self.plain_softplus,
        )
        if wanted("hash_table") if self.hashed is None else self.hashed:
            case = self._with_hashes(room, case, scope)
        return _with_views(room, case, scope) if self.strided else case

    def _with_hashes(self, room: Room, case: RouterCase, scope: Scope) -> RouterCase:
        limits = limits_of(scope.target)
        types = room.pick(*(limits.index_types(self.mixed) or limits.index_types()))
        case = hashed(case, *types, room.pick(1000, *[_VOCABULARY] * bool(self.hashed)))
        if not self.wild:
            return case
        # Only a fault shows a read, so most lie gigabytes away. In 32 bits the extremes wrap back.
        far = (2**28, -(2**28), 2**31 - 1, -(2**31), *[2**40] * (case.index_dtype == "int64"))
        tokens = (room.pick(-1, case.vocabulary, *far) for _ in range(room.pick(1, 2, 3)))
        return replace(case, padding_tokens=tuple(tokens))

    def _draw_dtypes(self, room: Room, scope: Scope) -> tuple[Dtype, Dtype]:
        limits = limits_of(scope.target)
        biases = sorted(limits.bias_dtypes, reverse=True)
        pairs = [(a, b) for b in biases for a in sorted(limits.dtypes, reverse=True)]
        if self.bfloat16:
            return room.pick(*(pair for pair in pairs if "bfloat16" in pair))
        return room.pick(*pairs) if self.any_dtypes else pairs[0]

    def _draw_step(self, room: Room, count: int, padded: bool) -> Step:
        others = [one_of(self.beside, self.kind)] * room.below(max(1, min(count, 3)))
        palette = [kind(room) for kind in (self.kind, *others)]
        first = room.below(len(palette))
        bias = room.pick(*self.biases)
        lives = [count - 1, count, count // 2, 1, 0] if self.padded else [count, count - 1]
        if self.wild:
            lives = [count - 1, count // 2, 0]
        return Step(
            palette=(*palette[first:], *palette[:first]),
            bias=bias,
            spared=room.experts - room.some() if bias in (*NON_FINITE, "lowest") else 0,
            live=max(0, min(count, room.pick(*lives))) if padded else None,
        )


def hashed(
    case: RouterCase, of_ids: IndexType, of_table: IndexType, vocabulary: int = 1000
) -> RouterCase:
    other = None if of_table == of_ids else of_table
    return replace(case, vocabulary=vocabulary, index_dtype=of_ids, table_dtype=other)


def _with_views(room: Room, case: RouterCase, scope: Scope) -> RouterCase:
    views = views_of(scope)
    granule = limits_of(scope.target).granule(case.dtype)
    options = {
        "row-stride": Strides(
            row=round_up(case.experts + room.pick(1, 64, 3, case.experts), granule)
        ),
        "column-stride": Strides(column=2),
        "bias-stride": Strides(bias=room.pick(2, 3)),
        "packed-stride": Strides(packed=case.columns + room.pick(1, 2)),
    }
    choices = [options[view] for view in views]
    if {"row-stride", "column-stride"} <= {*views} and granule == 1:
        choices.append(Strides(row=1, column=case.rows + 1))  # transposed
    together = Strides(*map(max, zip(*(vars(options[v]).values() for v in views), strict=True)))
    if together.row and together.column:
        together = replace(together, row=round_up(2 * case.experts + 1, granule))
    strides = room.pick(*choices, together)
    return replace(case, strides=strides, packed=case.packed or bool(strides.packed))


def examples(*listed: RouterCase, shared: bool = False) -> Callable[[Scope], Iterator[RouterCase]]:
    """Fixed cases, the small inputs of public bug reports: those within the target's limits."""

    def within_limits(scope: Scope) -> Iterator[RouterCase]:
        count = shared_counts(scope.target)[-1 if shared else 0]
        cases = (replace(case, shared_experts=count) for case in listed)
        return (case for case in cases if refusal(case, scope.target) is None)

    return within_limits


def by_hash(*cases: RouterCase) -> list[RouterCase]:
    """Each with every pair of index types."""
    types = list(itertools.product(get_args(IndexType), repeat=2))
    return [hashed(case, *pair) for case in cases for pair in types]


TIES = one_of(rows.tie_at_rank_k, rows.all_equal, rows.few_values, rows.tie_at_rank_k)
TIE_HEAVY = one_of(rows.small, TIES, rows.near_ties, BENIGN)
EVEN_BIASES: tuple[Bias, ...] = ("zero", "constant", "steps")
ANY_BIAS: tuple[Bias, ...] = ("noise", "zero", "steps", "narrow")


def v4(*palette: Row, bias: Bias = "zero", count: int = 1, live: int | None = None) -> RouterCase:
    return RouterCase(count, 384, 6, (Step(palette, bias, live=live),))


CHANGING = Batches(TIE_HEAVY, ANY_BIAS, steps=(2, 3, 4), any_features=True)
SIX_TWO_EIGHT = RouterCase(
    8, 384, 6, tuple(Step((Row("noise", 2),), "noise", live=live) for live in (6, 2, 8))
)

STANDARD_CASES = {
    "no-rows": Cases(
        Batches(rows.small, row_counts=(0,), cpu_row_counts=(0,), any_features=True), weight=0.125
    ),
    "strides": Cases(
        Batches(
            rows.small, ("noise",), row_counts=(2, 6, 9, 33), cpu_row_counts=(2, 3), strided=True
        ),
        pinned=examples(replace(v4(Row("noise", 2), count=3), strides=Strides(row=512))),
        weight=1.5,
        limits=[strided],
        level="hardened",
    ),
    "leaves-inputs": Cases(Batches(BENIGN, any_features=True), weight=0.5),
    "reused-buffers": Cases(
        Batches(rows.small, ("noise",), steps=(2, 3), any_features=True), weight=0.5
    ),
    "independent-rows": Cases(
        Batches(
            TIES,
            EVEN_BIASES,
            beside=TIE_HEAVY,
            steps=(2,),
            row_counts=(2, 3, 4, 6, 8, 9, 33),
            cpu_row_counts=(2, 4, 6),
        ),
        limits=[rows_over(1)],
        level="required",
    ),
    "current-stream": Cases(Batches(BENIGN), weight=0.25),
    "graph-replay": Cases(CHANGING, pinned=examples(SIX_TWO_EIGHT)),
    "repeatable": Cases(Batches(TIES, EVEN_BIASES, any_features=True), weight=0.5),
    "replay-bits": Cases(CHANGING, pinned=examples(SIX_TWO_EIGHT)),
    "result-form": Cases(
        Batches(BENIGN, cpu_row_counts=(2, 1, 9), any_dtypes=True, any_features=True), weight=0.25
    ),
}
