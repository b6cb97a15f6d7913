"""Strategies for slots cases, and the fitting of pinned ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.conditioned import Borrowed, fenced
from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.contracts.slots import limits
from pytest_dsv4.contracts.slots.cases import (
    MAX_CELLS,
    MAX_ENTRIES,
    MAX_LENGTH,
    MAX_TOKENS,
    Holes,
    Padding,
    Past,
    Request,
    SlotsCase,
)
from pytest_dsv4.contracts.slots.limits import LONGEST_USUAL_K, Listing, limits_of
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.errors import NotRun

_USUAL_PAGES = (64, 256)
_FAR_SLOT = 2**27  # of 584 bytes each, so many fill a GPU


@dataclass(frozen=True)
class Room(Drawing):
    """What a request's length is drawn within."""

    k: int
    ratio: int
    window: int
    page_size: int
    longest: int

    def below(self, count: int) -> int:
        return super().below(max(1, count))


Kind = Callable[[Room], int]


def full(room: Room) -> int:
    """More entries than k, or just as many."""
    more = room.pick(0, 1, room.longest, room.below(room.longest // room.ratio))
    return (room.k + more) * room.ratio + room.below(room.ratio)


def short(room: Room) -> int:
    entries = room.pick(1, 0, room.k - 1, room.page_size + 1, room.below(room.k))
    return min(entries, room.k - 1) * room.ratio + room.below(room.ratio)


def young(room: Room) -> int:
    return room.pick(1, 2, 1 + room.below(room.window))


def as_the_window_fills(room: Room) -> int:
    return room.window + room.pick(1, 1, 0, 0, 2, -1)


def by_a_page(room: Room) -> int:
    """The window begins or ends at the edge of a page, or beside it."""
    edge = (1 + room.below(room.longest // room.page_size)) * room.page_size
    return edge + room.pick(0, room.window) + room.pick(1, 0, -1)


def anywhere(room: Room) -> int:
    return room.longest - room.below(room.longest)


def filling_its_row(room: Room) -> int:
    return room.longest - room.pick(0, 1)


def usual(room: Room) -> int:
    kinds = [full, short] * bool(room.k) + [young, as_the_window_fills] * bool(room.window)
    return room.pick(*kinds, anywhere, by_a_page)(room)


WINDOWS = one_of(as_the_window_fills, as_the_window_fills, young, by_a_page)


@dataclass(frozen=True)
class Batches:
    """Cases in whose every step one request, at any place, is of the kind under test."""

    kind: Kind = usual
    listings: tuple[Listing, ...] = ("indices", "window", "both")
    steps: tuple[int, ...] = (1,)
    requests: tuple[int, ...] = (1, 2, 3, 5, 12)
    cpu_requests: tuple[int, ...] = (1, 2, 3)
    copies: tuple[int, ...] = (1,)
    queries: tuple[int, ...] = (1,)
    """The tokens of that request. The others have those of a decode step."""
    soak_queries: tuple[int, ...] = ()
    holes: tuple[Holes, ...] = ("none",)
    past: tuple[Past, ...] = ("none",)
    padding: tuple[Padding, ...] = ()
    dead: bool = False
    starts: bool = False
    drafts: bool = False
    long_rows: bool = False
    all_pages: bool = False
    entries: int = 4096
    """That a row of the table has room for."""
    spare_rows: tuple[int, ...] = (0, 1, 2)
    far: bool = False
    strided: bool = False

    def __call__(self, scope: Scope) -> st.SearchStrategy[SlotsCase]:
        if reason := limits.lists(*self.listings)(scope):
            raise NotRun(reason)
        return drawn(lambda drawing: _Draw(self, drawing, scope).case())


class _Draw:
    def __init__(self, batches: Batches, drawing: Drawing, scope: Scope) -> None:
        self.of, self.drawing, self.pick, self.scope = batches, drawing, drawing.pick, scope
        self.target, self.limits = scope.target, limits_of(scope.target)
        self.pads = bool(batches.padding) and limits.takes_padding(self.target)
        required = self.limits.requires
        self.block = self.pick(5, 2, 3, 8) if batches.drafts or "draft_block" in required else 0
        self.block = min(self.block, self.limits.max_rows)

    def case(self) -> SlotsCase:
        of, pick, required = self.of, self.pick, self.limits.requires
        listing = pick(*(name for name in limits.listings_of(self.target) if name in of.listings))
        k = 0 if listing == "window" else self._k()
        window = 0 if listing == "indices" else pick(*self.limits.windows)
        ratio = pick(*self.limits.compress_ratios) if k else 1
        sizes = self.limits.page_sizes
        page_size = pick(*([n for n in sizes if of.all_pages or n in _USUAL_PAGES] or sizes))
        width = self._width(k, ratio, page_size)
        longest = min(MAX_LENGTH, width * page_size * ratio)
        if k and limits.lists_all(self.target):
            longest = min(longest, (k + 1) * ratio - 1)
        room = Room(self.drawing.choices, k, ratio, window, page_size, longest)
        cells = width * (1 + ratio * (listing == "both"))
        shapes = self._shapes(room, MAX_CELLS // cells - 2)
        tokens = sum(queries * copies for queries, copies in shapes)
        if self.pads:
            spare = pick(1, 2, 5) if of.steps == (1,) else pick(0, 1, 3)
            tokens = min(tokens + spare * (self.block or 1), self.limits.max_rows)
        has_starts = bool(window) and (of.starts or "window_starts" in required)
        return SlotsCase(
            tokens=tokens,
            steps=tuple(self._step(room, shapes, has_starts) for _ in range(pick(*of.steps))),
            page_size=page_size,
            width=width,
            k=k,
            window=window,
            compress_ratio=ratio,
            draft_block=self.block,
            has_starts=has_starts,
            padding=pick(*of.padding) if self.pads else "cleared",
            shuffled=not limits.goes_by_request(self.target) and pick(False, True, True),
            spare_rows=pick(*of.spare_rows),
            strided=of.strided,
            first_page=_FAR_SLOT // page_size if of.far else 1,
            seed=room.below(256),
        )

    def _k(self) -> int:
        widths = self.limits.k
        chosen = [k for k in widths if (k > LONGEST_USUAL_K) == self.of.long_rows]
        return self.pick(*(chosen or [min(widths)]))

    def _width(self, k: int, ratio: int, page_size: int) -> int:
        """One of a few, since engines compile a kernel for each. Odd, but for a whole context."""
        entries = min(max(self.of.entries, 2 * k * self.of.long_rows), MAX_LENGTH // ratio)
        if ratio > 4 and not (self.of.far or self.of.long_rows):
            entries = units_for(entries, 8)
        return units_for(entries, page_size) + (entries * ratio < MAX_LENGTH)

    def _shapes(self, room: Room, rows: int) -> list[tuple[int, int]]:
        """Each request's tokens and copies, as far as they fit. The first is under test."""
        of, on_gpu = self.of, self.scope.on_gpu
        queries = of.queries + of.soak_queries * (on_gpu and self.scope.profile == "soak")
        left = min(self.limits.max_rows, MAX_TOKENS, MAX_ENTRIES // (room.k + room.window) - 64)
        left -= self.pads and left > (self.block or 1)
        shapes = []
        for number in range(self.pick(*(of.requests if on_gpu else of.cpu_requests))):
            tokens = self.block or self.pick(*((1, 1, 2, 4) if number else queries))
            tokens = self.block or max(1, min(tokens, left, room.longest))
            if copies := min(1 if number else self.pick(*of.copies), left // tokens, rows):
                shapes.append((tokens, copies))
                left, rows = left - tokens * copies, rows - copies
        return shapes

    def _step(self, room: Room, shapes: list[tuple[int, int]], starts: bool) -> tuple[Request, ...]:
        of, pick, requests = self.of, self.pick, []
        if self.pads and shapes:  # requests finish, and their tokens become padding
            shapes = shapes[: max(1, len(shapes) - pick(0, 1, room.below(len(shapes))))]
        for number, (tokens, copies) in enumerate(shapes):
            tested = not number or pick(False, True)
            length = min(max((of.kind if tested else usual)(room), tokens), room.longest)
            request = Request(length, tokens, copies=copies)
            if tested and room.k:
                request = replace(request, holes=pick(*of.holes), past=pick(*of.past))
            if tested and starts:
                back = pick(1, 0, room.window - 2, room.window, room.below(2 * room.window))
                request = replace(request, window_start=max(0, length - tokens - back))
            requests.append(replace(request, live=not of.dead or (bool(number) and not tested)))
        first = room.below(len(requests))
        return (*requests[first:], *requests[:first])


def examples(*listed: SlotsCase) -> Callable[[Scope], Iterator[SlotsCase]]:
    """The small inputs of public bug reports, each in every listing that a target takes."""

    def fitted(scope: Scope) -> Iterator[SlotsCase]:
        taken = limits_of(scope.target)
        for case in listed:
            for k, window in ((min(taken.k), 0), (0, case.window), (min(taken.k), case.window)):
                if (k or not case.k) and (window or case.k):
                    size = case.page_size if case.page_size in taken.page_sizes else None
                    size = size or taken.page_sizes[0]
                    ratio = taken.compress_ratios[0] if k else 1
                    width = units_for(case.width * case.page_size, size)
                    shapes = {"k": k, "window": window, "page_size": size, "width": width}
                    example = replace(case, compress_ratio=ratio, **shapes)  # type: ignore[arg-type]
                    if limits.refusal(example, scope.target) is None:
                        yield example

    return fitted


_SEVERAL = Batches(requests=(2, 3, 5, 12), cpu_requests=(2, 3))
_CHANGING = replace(_SEVERAL, steps=(3, 2), queries=(1, 2, 6), padding=("cleared", "stale"))
_TO_THE_TABLES_END = Batches(filling_its_row, requests=(1,), cpu_requests=(1,), spare_rows=(0,))

STANDARD_CASES = {
    "strides": Cases(
        replace(_SEVERAL, kind=anywhere, strided=True),
        weight=0.25,
        sent_by="vLLM's `_forward_prefill` at ratio 128, whose indices are a slice of a buffer",
    ),
    "no-tokens": Cases(Batches(requests=(0,), cpu_requests=(0,)), weight=0.125),
    "leaves-inputs": Cases(Batches(padding=("stale",)), weight=0.25),
    "current-stream": Cases(Batches(anywhere), weight=0.1),
    "graph-replay": Cases(_CHANGING, weight=0.5),
    "reused-buffers": Cases(_CHANGING, weight=0.75),
    "result-form": Cases(Batches(queries=(2,)), weight=0.25),
    "bounds": Cases(Borrowed(fenced, _TO_THE_TABLES_END), weight=0.75),
}
