"""Strategies for attention cases. Each kind of row holds one hazard, and is otherwise benign."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.attention.cases import (
    DATA_BYTES,
    MAX_SCORES,
    PADDED_HEADS,
    SLOT_BYTES,
    WIDTH,
    AttentionCase,
    Cache,
    Junk,
    Past,
    Row,
)
from pytest_dsv4.contracts.attention.limits import limits_of, refusal, required
from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.core.clauses import Scope


@dataclass(frozen=True)
class Room(Drawing):
    k: int
    lengths: bool

    def fewer(self) -> int:
        """From 1 to k - 1: few, nearly all, or either side of a tile's edge."""
        return min(
            self.k - 1, self.pick(5, self.k - 1, 1, 63, 64, 65, self.k // 2, self.k - 16) or 1
        )


RowKind = Callable[[Room], Row]


def full(room: Room) -> Row:
    return Row(room.k, room.k)


def short(room: Room) -> Row:
    """As top-k leaves a context of fewer than k."""
    keys = room.fewer()
    return Row(keys, keys if room.lengths and room.pick(False, True) else room.k)


def holed(room: Room) -> Row:
    return Row(room.fewer(), room.k, room.pick("leading", "scattered", "middle", "leading"))


def empty(room: Room) -> Row:
    return room.pick(Row(0, room.k), *[Row(0, 0, past="unnamed")] * room.lengths)


def cut_off(past: Past) -> RowKind:
    def row(room: Room) -> Row:
        length = room.fewer()
        keys = room.pick(length, length, units_for(length, 2))
        return Row(keys, length, room.pick("trailing", "scattered"), past)

    return row


BENIGN = one_of(full, short)
ANY_ROW = one_of(full, short, holed, empty)


@dataclass(frozen=True)
class Batches:
    """Cases whose every step holds at least one row of the kind under test."""

    kind: RowKind
    beside: RowKind = BENIGN
    steps: tuple[int, ...] = (1,)
    dummy_first: bool = False
    """The first step is often one key a token, as the batch is that engines capture on."""
    tokens: tuple[int, ...] = (1, 2, 3, 6, 8, 17)
    cpu_tokens: tuple[int, ...] = (1, 2)
    all_heads: bool = False
    """On a CPU too, where otherwise the fewest serve."""
    cpu_k: int = 192
    """On a CPU, the largest k to draw, unless the target takes none so small."""
    least_k: int = 0
    caches: tuple[Cache, ...] = ("spikes",)
    junk: Junk = "large"
    cut_off_too: bool = False
    """Where there are lengths, entries past them name the junk."""
    names_ends: bool = False
    sharpness: tuple[int, ...] = (0,)
    shifts: tuple[int, ...] = (0,)
    features: tuple[str, ...] = ()
    """Always given. The target's others are given at times."""
    padded: bool = False
    native_too: bool = False
    """Pad only head counts that the target also takes as they are."""
    strided: bool = False
    page_gaps: bool = False

    def __call__(self, scope: Scope) -> st.SearchStrategy[AttentionCase]:
        return drawn(lambda drawing: self.draw_case(drawing, scope))

    def draw_case(self, drawing: Drawing, scope: Scope, k: int | None = None) -> AttentionCase:
        limits, on_gpu = limits_of(scope.target), scope.device == "cuda"

        def wanted(feature: str) -> bool:
            always = feature in (*self.features, *required(scope.target))
            return always or (feature in scope.target.features and drawing.pick(False, True))

        widths = sorted(k for k in limits.k if k >= min(self.least_k, max(limits.k)))
        widths = [k for k in widths if on_gpu or k <= max(self.cpu_k, widths[0])]
        room = Room(drawing.draw, k or drawing.pick(*widths), wanted("lengths"))
        heads = self._draw_heads(room, scope)
        tokens = min(room.pick(*(self.tokens if on_gpu else self.cpu_tokens)), limits.max_rows)
        page_size = room.pick(*limits.page_sizes) if wanted("paged_kv") else 0
        slots = round_up(room.k + room.k // room.pick(4, 1) + 4, page_size or 1)
        tokens = min(tokens, MAX_SCORES // (heads * slots))
        steps = tuple(self._draw_step(room, tokens) for _ in range(room.pick(*self.steps)))
        if self.dummy_first and room.pick(True, False):
            steps = ((Row(1, 1 if room.lengths else room.k),), *steps[1:])
        if self.cut_off_too:
            past: Past = "unnamed" if limits.nan_past_lengths else "minus-one"
            steps = tuple(tuple(replace(row, past=past) for row in step) for step in steps)
        return AttentionCase(
            tokens=tokens,
            heads=heads,
            k=room.k,
            slots=slots,
            steps=steps,
            scale=room.pick(WIDTH**-0.5, WIDTH**-0.5, 0.0625, 0.03),
            cache=room.pick(*self.caches),
            junk=self.junk,
            names_ends=self.names_ends,
            sharpness=room.pick(*self.sharpness),
            shift=room.pick(*self.shifts),
            lengths=room.lengths,
            sink=wanted("sink"),
            padded=self.padded,
            strided=self.strided,
            page_size=page_size,
            page_stride=page_size and self._draw_page_stride(room, page_size, scope),
            seed=room.below(256),
        )

    def _draw_heads(self, room: Room, scope: Scope) -> int:
        heads = sorted(limits_of(scope.target).heads)
        if self.padded:
            heads = [n for n in (heads if self.native_too else (8, 16, 32)) if n < PADDED_HEADS]
        return room.pick(*heads[: None if self.all_heads or scope.device == "cuda" else 1])

    def _draw_step(self, room: Room, tokens: int) -> tuple[Row, ...]:
        others = [one_of(self.beside, self.kind)] * room.below(max(1, min(tokens, 3)))
        rows = [kind(room) for kind in (self.kind, *others)]
        first = room.below(len(rows))
        return (*rows[first:], *rows[:first])

    def _draw_page_stride(self, room: Room, page_size: int, scope: Scope) -> int:
        """With a gap, it is a multiple of 576 where it can be, as in SGLang's pool."""
        size, alignment = page_size * SLOT_BYTES, limits_of(scope.target).page_alignment
        if not self.page_gaps:
            return round_up(size, alignment)
        unit = math.lcm(alignment, DATA_BYTES)
        return round_up(size + room.pick(1, 2000), unit if unit <= 4096 else alignment)


def examples(*listed: AttentionCase) -> Callable[[Scope], Iterator[AttentionCase]]:
    """Fixed cases, the small inputs of public bug reports, fitted to a target's heads and cache."""

    def fitted(scope: Scope) -> Iterator[AttentionCase]:
        limits, needed = limits_of(scope.target), required(scope.target)
        size = limits.page_sizes[0] * ("paged_kv" in needed)
        for example in listed:
            case = replace(
                example,
                heads=min(limits.heads),
                slots=round_up(example.slots, size or 1),
                page_size=size,
                page_stride=round_up(size * SLOT_BYTES, limits.page_alignment),
            )
            if refusal(case, scope.target) is None:
                yield case

    return fitted


CHANGING = Batches(ANY_ROW, ANY_ROW, steps=(2, 3), dummy_first=True)

STANDARD_CASES = {
    "strides": Cases(Batches(BENIGN, strided=True, tokens=(2, 3, 8), cpu_tokens=(2,)), weight=0.25),
    "no-tokens": Cases(Batches(full, tokens=(0,), cpu_tokens=(0,)), weight=0.1),
    "leaves-inputs": Cases(Batches(short, steps=(2,)), weight=0.25),
    "current-stream": Cases(Batches(BENIGN), weight=0.1),
    "graph-replay": Cases(CHANGING, weight=0.5),
    "repeatable": Cases(Batches(BENIGN, caches=("dense",), sharpness=(-2,)), weight=0.25),
    "replay-bits": Cases(CHANGING, weight=0.25),
    "independent-rows": Cases(
        Batches(BENIGN, ANY_ROW, steps=(2,), tokens=(2, 3, 8, 17), cpu_tokens=(2, 3), junk="none"),
        weight=0.5,
    ),
    "reused-buffers": Cases(Batches(ANY_ROW, steps=(2,), cpu_tokens=(1,)), weight=0.25),
}
