"""Strategies for whole store cases, pinned ones, and the case that a chain starts with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hypothesis import strategies as st

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.formats import FormatName
from pytest_dsv4.contracts.store.cases import (
    GROUPS_IN_THE_TABLE,
    KEY_WIDTH,
    MAX_POSITIONS,
    NORMED_EXPONENTS,
    Kind,
    Norm,
    Order,
    Rope,
    Step,
    StoreCase,
)
from pytest_dsv4.contracts.store.limits import (
    StoreKeywords,
    formats_of,
    limits_of,
    ratios_of,
    refusal,
    required,
)
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness.search.choices import Dealer

_FIRST_PAGE_PAST_2_GIB = 1994


@dataclass(frozen=True)
class Batches:
    kinds: tuple[Kind, ...] = ("ordinary",)
    exponents: Sequence[int] = (0, 2, -3)
    orders: tuple[Order, ...] = ("scattered", "run", "ends")
    tokens: tuple[int, ...] = (1, 2, 3, 5, 8, 17, 33, 64, 131)
    cpu_tokens: tuple[int, ...] = (2, 1, 3)
    soak_tokens: tuple[int, ...] = ()
    """More choices on a GPU, in that profile."""
    steps: tuple[int, ...] = (1,)
    padding: Literal["none", "at-times", "no-slot", "dummy-slot"] = "none"
    features: tuple[str, ...] = ()
    """Always given. The target's others are given at times."""
    fused: Literal["anyhow", "gently", "if-required"] = "anyhow"
    """But for "anyhow", the norm and RoPE mostly leave a recipe's values as they are."""
    above_ratio_1: bool = False
    page_gaps: tuple[int, ...] = (0, 1)
    row_gaps: tuple[int, ...] = (0,)
    spare_rows: tuple[int, ...] = (0,)
    far: bool = False
    late: bool = False

    def __call__(self, scope: Scope) -> st.SearchStrategy[StoreCase]:
        return drawn(lambda drawing: self.draw_case(drawing, scope, self._formats(scope.target)))

    def simplest(self, scope: Scope) -> Iterator[StoreCase]:
        """To pin: in each format that the target takes, the case to which the others shrink."""
        for format in self._formats(scope.target):
            yield self.draw_case(Drawing(Dealer(seed=0)), scope, [format])

    def _formats(self, target: Target) -> list[FormatName]:
        return formats_of(target, "hadamard" in self.features)

    def draw_case(self, drawing: Drawing, scope: Scope, formats: Sequence[FormatName]) -> StoreCase:
        target, pick, limits = scope.target, drawing.pick, limits_of(scope.target)
        tokens = pick(*self._token_counts(scope))
        pool = pools.draw_pool(
            drawing, target, formats, lambda size: tokens + 2 * size, self.page_gaps
        )
        if not limits.any_page_stride:
            pool = replace(pool, page_stride=pools.least_stride(pool, target))
        if self.far:
            narrow = replace(target, keywords=replace(limits, padded_pages=False))
            wide = limits.any_page_stride and pick(True, False)
            pool = pools.far_away(pool, target if wide else narrow, 2**32, pick(False, True))

        def wanted(feature: str) -> bool:
            if feature in (*self.features, *required(target)):
                return True
            offered = feature in target.features and self.fused != "if-required"
            return offered and pick(False, True, self.fused == "anyhow")

        exponents = [pick(*self.exponents) for _ in range(pick(*self.steps))]
        norm = self._norm(drawing, exponents) if wanted("norm_weight") else None
        rope = self._rope(drawing) if wanted("cos_sin") else None
        ratios = [ratio for ratio in ratios_of(target) if ratio > self.above_ratio_1]
        ratio = pick(*ratios) if rope else 1
        longest = MAX_POSITIONS if scope.on_gpu else MAX_POSITIONS // 8
        padding_slot = self._padding_slot(target)
        return StoreCase(
            tokens,
            pool,
            tuple(self._step(drawing, exponent, tokens) for exponent in exponents),
            norm=norm,
            epsilon=pick(1e-6, 1e-20) if norm else 1e-6,
            rope=rope,
            ratio=ratio,
            first_position=(longest // ratio - GROUPS_IN_THE_TABLE) * ratio * self.late,
            hadamard=pool.layout.width == KEY_WIDTH and wanted("hadamard"),
            padding_slot=padding_slot,
            spares_slot_0=padding_slot == 0 or not limits.slot_zero,
            gap=pick(*self.row_gaps),
            spare_rows=pick(*self.spare_rows),
            seed=drawing.below(256),
        )

    def _token_counts(self, scope: Scope) -> list[int]:
        counts = self.cpu_tokens
        if scope.on_gpu:
            counts = (*self.tokens, *self.soak_tokens * (scope.profile == "soak"))
        return [min(count, StoreKeywords.widest(scope.target).max_rows) for count in counts]

    def _norm(self, drawing: Drawing, exponents: Sequence[int]) -> Norm:
        if self.fused == "anyhow":
            return "ordinary"
        is_moderate = all(exponent in NORMED_EXPONENTS for exponent in exponents)
        return "ordinary" if is_moderate and drawing.below(4) == 3 else "carrying"

    def _rope(self, drawing: Drawing) -> Rope:
        is_gentle = self.fused == "if-required" or (self.fused == "gently" and drawing.below(4) < 3)
        return "identity" if is_gentle else "angles"

    def _padding_slot(self, target: Target) -> int:
        """Outside the clauses on padding, a batch is padded as the target's own callers do it."""
        limits = limits_of(target)
        is_unsent = "store.no-slot" in limits.hardened or not limits.negative_slots
        is_dummy = self.padding == "dummy-slot" or (self.padding == "at-times" and is_unsent)
        return 0 if is_dummy else -1

    def _step(self, drawing: Drawing, exponent: int, tokens: int) -> Step:
        step = Step(drawing.pick(*self.kinds), exponent, drawing.pick(*self.orders))
        if self.padding == "none":
            return step
        counts = (1, max(1, tokens // 2), max(1, tokens - 1), tokens)
        padding = drawing.pick(*(0, 0, 0) * (self.padding == "at-times"), *counts)
        return replace(
            step, padding=min(padding, tokens), trailing=drawing.pick(False, False, True)
        )


def page_1994(batches: Batches) -> Callable[[Scope], Iterator[StoreCase]]:
    """Among other layers' pages, it is the first whose offset passes 2^31."""

    def cases(scope: Scope) -> Iterator[StoreCase]:
        case = next(batches.simplest(scope))
        if case.pool.page_bytes <= pools.SHARED_POOL and case.pool.pages <= 16:
            far = {"page_stride": pools.SHARED_POOL, "first_page": _FIRST_PAGE_PAST_2_GIB}
            case = replace(case, pool=replace(case.pool, **far))  # type: ignore[arg-type]
            yield from [case] * (refusal(case, scope.target) is None)

    return cases


def ordinary_case(
    target: Target, pool: pools.Pool, tokens: int, steps: int, seed: int = 0
) -> StoreCase:
    """For a chain: values near 1, into ordinary records, fused only as `target` needs."""
    needed = required(target)
    return StoreCase(
        tokens,
        pool,
        (Step(),) * steps,
        norm="ordinary" if "norm_weight" in needed else None,
        rope="angles" if "cos_sin" in needed else None,
        ratio=ratios_of(target)[0] if "cos_sin" in needed else 1,
        hadamard="hadamard" in needed,
        spares_slot_0=not limits_of(target).slot_zero,
        seed=seed,
    )
