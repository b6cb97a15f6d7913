"""Strategies for whole attention cases, and the fitting of pinned ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.attention import layout
from pytest_dsv4.contracts.attention.cases import (
    MAX_QUERIES,
    MAX_SCORES,
    PADDED_HEADS,
    WIDTH,
    AttentionCase,
    Cache,
    ExtraCache,
    Junk,
    Row,
)
from pytest_dsv4.contracts.attention.limits import (
    AttentionKeywords,
    formats_of,
    limits_of,
    refusal,
    required,
    two_caches,
    widest_of,
)
from pytest_dsv4.contracts.attention.rows import ANY_ROW, BENIGN, Room, RowKind, full, short
from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.formats import AttentionFormat
from pytest_dsv4.contracts.pools import SHARED_POOL
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.core.clauses import Scope

_USUAL_K = 4096
_USUAL_SCORES = 2**25
_LONGEST_WINDOW = 256

Steps = tuple[tuple[Row, ...], ...]


@dataclass(frozen=True)
class Batches:
    """Cases whose every step holds at least one row of the kind under test."""

    kind: RowKind
    beside: RowKind = BENIGN
    mixes: bool = True
    """Whether `kind` is among the other rows too."""
    steps: tuple[int, ...] = (1,)
    dummy_first: bool = False
    """The first step is often one key a token, as the batch is that engines capture on."""
    tokens: tuple[int, ...] = (1, 2, 3, 6, 8, 17)
    cpu_tokens: tuple[int, ...] = (1, 2)
    soak_tokens: tuple[int, ...] = ()
    """More choices on a GPU, in that profile."""
    all_heads: bool = False
    """On a CPU too, where otherwise the fewest serve."""
    cpu_k: int = 192
    """On a CPU, the largest k to draw, unless the target takes none so small."""
    least_k: int = 0
    most_k: int = _USUAL_K
    caches: tuple[Cache, ...] = ("spikes",)
    junk: Junk = "large"
    cut_off_too: bool = False
    """Where there are lengths, entries past them name the junk."""
    names_ends: bool = False
    sharpness: tuple[int, ...] = (0,)
    shifts: tuple[int, ...] = (0,)
    exponents: tuple[int, ...] = (0,)
    """Of the cache. The queries make up for it, as far as they can."""
    features: tuple[str, ...] = ()
    """Always given. The target's others are given at times."""
    padded: bool = False
    nan_heads: bool = False
    native_too: bool = False
    """Pad only head counts that the target also takes as they are."""
    strided: bool = False
    strided_out: bool = False
    page_gaps: bool = False
    wide: bool = False
    """Goes past the default of each limit that the target leaves unsaid."""
    only_heads: tuple[int, ...] = ()
    only_k: tuple[int, ...] = ()
    only_pages: tuple[int, ...] = ()
    only_v41: bool = False
    far: bool = False
    """The slots lie 4 or 8 GiB into their cache."""

    def __call__(self, scope: Scope) -> st.SearchStrategy[AttentionCase]:
        return drawn(lambda drawing: self.draw_case(drawing, scope))

    def draw_case(self, drawing: Drawing, scope: Scope, k: int | None = None) -> AttentionCase:
        return _Draw(self, drawing, scope).case(k)


class _Draw:
    def __init__(self, batches: Batches, drawing: Drawing, scope: Scope) -> None:
        self.of, self.drawing, self.pick = batches, drawing, drawing.pick
        self.scope, self.target, self.on_gpu = scope, scope.target, scope.on_gpu
        self.limits: AttentionKeywords = (widest_of if batches.wide else limits_of)(scope.target)

    def wanted(self, feature: str) -> bool:
        always = feature in (*self.of.features, *required(self.target))
        return always or (feature in self.target.features and self.pick(False, True))

    def case(self, k: int | None) -> AttentionCase:
        of, pick = self.of, self.pick
        two = not two_caches(self.scope) and (self._only_extra() or self.wanted("extra_paged_kv"))
        room = Room(
            self.drawing.choices, k or pick(*self._widths(False, two)), self.wanted("lengths")
        )
        heads = self._heads()
        counts = of.tokens + of.soak_tokens * (self.scope.profile == "soak")
        tokens = min(pick(*(counts if self.on_gpu else of.cpu_tokens)), self.limits.max_rows)
        page_size = pick(*self._page_sizes(False)) if two or self.wanted("paged_kv") else 0
        slots = self._slots(room, page_size)
        tokens = min(tokens, self._most_tokens(heads, slots))
        kinds, steps = self._steps(room, tokens)
        format = self._format(two) if page_size else "v4"
        scales = (WIDTH**-0.5,) if self.scope.model else (WIDTH**-0.5, WIDTH**-0.5, 0.0625, 0.03)
        exponent = pick(*of.exponents)
        case = AttentionCase(
            tokens=tokens,
            heads=heads,
            k=room.k,
            slots=slots,
            steps=steps,
            scale=pick(*scales),
            cache=pick(*of.caches),
            junk=of.junk,
            names_ends=of.names_ends,
            sharpness=max(-8, min(pick(*of.sharpness) - exponent, 8)),
            exponent=exponent,
            shift=pick(*of.shifts),
            lengths=room.lengths,
            sink=self.wanted("sink"),
            padded=of.padded,
            strided=of.strided,
            page_size=page_size,
            page_stride=page_size and self._page_stride(format, page_size),
            seed=room.below(256),
            format=format,
            nan_heads=of.nan_heads,
            strided_out=self._strided_out(),
        )
        case = self._with_extra(case, kinds) if two else case
        return self._far_away(case) if of.far else case

    def _only_extra(self) -> bool:
        """Whether the shape under test is one that the target takes only in its extra cache."""
        asked = ((self.of.only_k, self.limits.k), (self.of.only_pages, self.limits.page_sizes))
        return any(only and not {*only} & {*taken} for only, taken in asked)

    def _widths(self, extra: bool, two: bool = True) -> list[int]:
        """Beside an extra cache, the first is the window."""
        of, taken = self.of, sorted(self.limits.widths(extra))
        if two and not extra and ({*of.only_k} & {*self.limits.widths(True)} or not of.only_k):
            return [k for k in taken if k <= (_LONGEST_WINDOW if self.on_gpu else 0)] or taken[:1]
        if asked := _among(of.only_k, taken):
            return asked
        widths = [k for k in taken if k >= min(of.least_k, taken[-1])]
        return [k for k in widths if k <= max(of.most_k if self.on_gpu else of.cpu_k, widths[0])]

    def _heads(self) -> int:
        of, model, heads = self.of, self.scope.model, sorted(self.limits.heads)
        if of.padded:
            shares = model.heads_on_a_rank if model else (8, 16, 32)
            heads = [n for n in (heads if of.native_too else shares) if n < PADDED_HEADS]
        if not (of.all_heads or of.only_heads or self.on_gpu):
            heads = [n for n in heads if n <= max(8 * bool(model or of.wide), heads[0])]
        return self.pick(*(_among(of.only_heads, heads) or heads))

    def _page_sizes(self, extra: bool) -> Sequence[int]:
        taken = self.limits.pages(extra)
        return _among(self.of.only_pages, taken) or taken

    def _slots(self, room: Room, page_size: int) -> int:
        return round_up(room.k + room.k // self.pick(4, 1) + 4, page_size or 1)

    def _most_tokens(self, heads: int, slots: int) -> int:
        scores = MAX_SCORES if self.of.soak_tokens else _USUAL_SCORES
        return min(scores // (heads * slots), MAX_QUERIES // heads)

    def _steps(self, room: Room, tokens: int) -> tuple[list[list[RowKind]], Steps]:
        """Also the kind of each row, so that a token has the same hazard in both caches."""
        kinds, steps = [], []
        for _ in range(self.pick(*self.of.steps)):
            count = room.below(max(1, min(tokens, 3)))
            other = one_of(self.of.beside, self.of.kind) if self.of.mixes else self.of.beside
            palette = [self.of.kind, *[other] * count]
            rows = [kind(room) for kind in palette]
            first = room.below(len(rows))
            kinds.append([*palette[first:], *palette[:first]])
            steps.append((*rows[first:], *rows[:first]))
        return kinds, self._finished(room, steps)

    def _finished(self, room: Room, steps: list[tuple[Row, ...]]) -> Steps:
        if self.of.dummy_first and self.pick(True, False):
            steps[0] = (Row(1, 1 if room.lengths else room.k),)
        if self.of.cut_off_too and self.limits.nan_past_lengths:
            steps = [tuple(replace(row, past="unnamed") for row in step) for step in steps]
        elif self.of.cut_off_too:
            steps = [tuple(replace(row, past="minus-one") for row in step) for step in steps]
        return tuple(steps)

    def _format(self, two: bool) -> AttentionFormat:
        names = [n for n in formats_of(self.target) if not two or formats_of(self.target, n)]
        names = [name for name in names if name != "v4" or not self.of.only_v41] or names
        return self.pick(*names) if names[1:] else names[0]

    def _page_stride(self, format: AttentionFormat, page_size: int) -> int:
        gap = self.pick(1, 2000) if self.of.page_gaps else 0
        if self.of.far and page_size >= 32 and self.pick(True, False):
            gap = max(1, SHARED_POOL - layout.page_stride(self.target, format, page_size))
        return layout.page_stride(self.target, format, page_size, gap)

    def _strided_out(self) -> bool:
        limits = self.limits
        taken = "out" in self.target.features and limits.strided_out and not limits.contiguous
        return taken and (self.of.strided or (self.of.strided_out and self.pick(True, False)))

    def _with_extra(self, case: AttentionCase, kinds: list[list[RowKind]]) -> AttentionCase:
        cuts_off = "lengths" in self.of.features and "extra_lengths" in self.target.features
        lengths = cuts_off or self.wanted("extra_lengths")
        room = Room(self.drawing.choices, self.pick(*self._widths(True)), lengths, is_extra=True)
        steps = [tuple(kind(room) for kind in palette) for palette in kinds]
        if not lengths:  # a kind that cuts rows off needs them
            steps = [tuple(replace(row, length=room.k) for row in step) for step in steps]
        size, format = self.pick(*self._page_sizes(True)), self._extra_format(case.format)
        slots, stride = self._slots(room, size), self._page_stride(format, size)
        extra = ExtraCache(
            room.k, slots, self._finished(room, steps), size, stride, lengths, format
        )
        tokens = min(case.tokens, self._most_tokens(case.heads, case.slots + slots))
        return replace(case, tokens=tokens, extra=extra)

    def _extra_format(self, beside: AttentionFormat) -> AttentionFormat:
        return self.pick(*formats_of(self.target, beside))

    def _far_away(self, case: AttentionCase) -> AttentionCase:
        """One cache at a time: without cuda-bindings, each takes gigabytes."""
        straddling = self.pick(False, True)
        if case.extra and self.pick(True, False):
            first = layout.first_far_slot(case.extra, straddling)
            return replace(case, extra=replace(case.extra, first_slot=first))
        offset = 2**32 if case.page_size else self.pick(2**32, 2**33)  # 2^31 or 2^32 elements
        return replace(case, first_slot=layout.first_far_slot(case, straddling, offset))


def _among(wanted: Iterable[int], taken: Sequence[int]) -> list[int]:
    return [value for value in wanted if value in taken]


def examples(*listed: AttentionCase) -> Callable[[Scope], Iterator[AttentionCase]]:
    """Fixed cases, the small inputs of public bug reports, fitted to a target's heads and cache."""

    def fitted(scope: Scope) -> Iterator[AttentionCase]:
        heads = min(limits_of(scope.target).heads)
        return as_listed(*(replace(example, heads=heads) for example in listed))(scope)

    return fitted


def as_listed(*listed: AttentionCase) -> Callable[[Scope], Iterator[AttentionCase]]:
    """The same, for cases that are about their heads."""

    def fitted(scope: Scope) -> Iterator[AttentionCase]:
        target, needed = scope.target, required(scope.target)
        for example in listed:
            size = example.page_size or limits_of(target).page_sizes[0] * ("paged_kv" in needed)
            format = formats_of(target)[0] if size else "v4"
            case = replace(
                example,
                slots=round_up(example.slots, size or 1),
                lengths=example.lengths or "lengths" in needed,
                sink=example.sink or "sink" in needed,
                page_size=size,
                page_stride=size and layout.page_stride(target, format, size),
                format=format,
                first_slot=0,
            )
            if example.first_slot:
                case = replace(case, first_slot=layout.first_far_slot(case, straddling=False))
            if refusal(case, target) is None:
                yield case

    return fitted


CHANGING = Batches(ANY_ROW, ANY_ROW, steps=(2, 3), dummy_first=True)

STANDARD_CASES = {
    "strides": Cases(
        Batches(BENIGN, strided=True, tokens=(2, 3, 8), cpu_tokens=(2,)),
        weight=0.25,
        sent_by="vLLM's `build_c128a_topk_metadata`, and SGLang's call of `swapab_attention`",
    ),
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
    "result-form": Cases(Batches(BENIGN, cpu_tokens=(2, 1)), weight=0.125),
}
