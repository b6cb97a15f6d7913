"""Strategies for gather cases, and the fitting of pinned ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.gather.cases import MAX_LENGTH, MAX_OUT, Contents, GatherCase, Request
from pytest_dsv4.contracts.gather.limits import formats_of, limits_of, refusal
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target

_MOST_SLOTS = 2**14
_CONTEXTS = (4096, MAX_LENGTH)


@dataclass(frozen=True)
class Room(Drawing):
    """What a request is drawn for."""

    page_size: int
    can_skip: bool
    scope: Scope

    @property
    def on_gpu(self) -> bool:
        return self.scope.on_gpu

    def near(self, *sizes: int) -> int:
        return max(1, self.pick(*sizes) + self.pick(1, 0, -1))


Kind = Callable[[Room], Request]


def empty(room: Room) -> Request:
    length = room.pick(0, 0, 5) * room.can_skip
    return Request(length, length)


def short(room: Room) -> Request:
    return Request(2 + room.below(40 if room.on_gpu else 6))


def tiled(room: Room) -> Request:
    """Around the sizes at which kernels start another tile, or another turn of their workers."""
    return Request(room.near(*(4, 8, 16) + (32, 64, 128, 256, 512, 1024, 2048) * room.on_gpu))


def crossing(room: Room) -> Request:
    """It needs several pages. Triton's interpreter is spared the first where it can be."""
    size = room.page_size
    if room.on_gpu or size < 16:
        return Request(size * room.pick(1, 2, 3, 7) + 1 + room.pick(0, size - 1, room.below(size)))
    return Request(size + 1 + room.below(3), (size - 1 - room.below(3)) * room.can_skip)


def window(room: Room) -> Request:
    """It starts at, beside or well inside a page."""
    size, count = room.page_size, room.pick(short, tiled)(room).length
    skipped = size * room.pick(0, 1, 3) + room.pick(1, size - 1, 0, room.below(size))
    skipped = skipped or size
    return Request(skipped + count, skipped)


def late(room: Room) -> Request:
    """A window far into its request, and at times across a power of two."""
    count = short(room).length
    length = room.pick(2**16, 2**15, 2**17, 2**18, 2**19, 2**20 - 64) + room.pick(64, count // 2)
    return Request(length, length - count)


def long(room: Room) -> Request:
    """A prefill has up to 16,384 tokens and a window, and its compressed cache the context."""
    on_gpu = (16511, 32768, 65536 + 8) + (2**18, 2**20 - 1) * (room.scope.profile == "soak")
    count = room.near(*(8192, 4096, 1024) + on_gpu * room.on_gpu)
    skipped = min(room.pick(0, 1001) * room.can_skip, MAX_LENGTH - count)
    return Request(skipped + count, skipped)


def benign(room: Room) -> Request:
    return room.pick(short, tiled, *[crossing] * room.on_gpu, *[window] * room.can_skip)(room)


ANY_REQUEST = one_of(benign, benign, empty)


@dataclass(frozen=True)
class Batches:
    """Cases whose every step holds at least one request of the kind under test."""

    kind: Kind = benign
    beside: Kind = benign
    requests: tuple[int, ...] = (1, 2, 3, 4, 7)
    cpu_requests: tuple[int, ...] = (1, 2, 3)
    steps: tuple[int, ...] = (1,)
    contents: Contents = "ordinary"
    features: tuple[str, ...] = ()
    """Always given. The target's others are given at times."""
    windows_on_a_cpu: bool = False
    """There, `gather_lengths` is given in most cases."""
    page_gaps: tuple[int, ...] = (0, 1)
    far: tuple[int, ...] = ()
    """The pages lie past one of these offsets into their cache."""
    shared_pages: tuple[int, ...] = (0,)
    table_gaps: tuple[int, ...] = (0,)
    gap_rows: tuple[int, ...] = (0,)
    reach: int = 0
    """The last request's rows start this many elements into the workspace."""
    wild_entries: bool = False

    def __call__(self, scope: Scope) -> st.SearchStrategy[GatherCase]:
        return drawn(lambda drawing: self._case(drawing, scope))

    def _case(self, drawing: Drawing, scope: Scope) -> GatherCase:
        target, limits, pick = scope.target, limits_of(scope.target), drawing.pick
        on_gpu = scope.on_gpu
        format, size = pick(*formats_of(target)), pick(*limits.page_sizes)
        often = self.windows_on_a_cpu and not on_gpu
        room = Room(
            drawing.choices, size, self._gives("gather_lengths", drawing, target, often), scope
        )
        requests = min(pick(*(self.requests if on_gpu else self.cpu_requests)), limits.max_rows)
        steps = tuple(self._step(room, requests) for _ in range(pick(*self.steps)))
        recipes = [request for step in steps for request in step]
        rows = 256 + max(request.gathered for request in recipes)
        if requests * rows * FORMATS[format].width > MAX_OUT:
            requests, steps = 1, ((max(recipes, key=lambda request: request.gathered),),)
        pool = _pool(target, format, size, requests, steps, pick(*self.page_gaps))
        if self.far:
            pool = pools.far_away(pool, target, pick(*self.far), pick(False, False, True))
        longest = max(request.length for request in recipes)
        # Kernels are compiled for a table's width, so a GPU sees few.
        context = next(c for c in _CONTEXTS if c >= longest) if on_gpu else longest
        spare_entries = 3 if self.wild_entries else pick(0, 3)
        has_offset = self._gives("offset", drawing, target)
        case = GatherCase(
            pool,
            requests,
            steps,
            self.contents,
            gather_lengths=room.can_skip,
            shared_pages=pick(*self.shared_pages),
            least_table_width=max(1, units_for(context, size) + (0 if on_gpu else spare_entries)),
            table_gap=pick(*self.table_gaps),
            wild_entries=self.wild_entries,
            offset=pick(3, 1, 16, 130) if has_offset else 0,
            spare_rows=pick(0, 1, 5),
            gap_rows=pick(*self.gap_rows),
            seed=drawing.below(256),
        )
        if self.reach:
            apart = units_for(self.reach, (requests - 1) * FORMATS[format].width)
            return replace(case, gap_rows=apart - case.rows)
        return case

    def _gives(self, feature: str, drawing: Drawing, target: Target, often: bool = False) -> bool:
        if feature in (*self.features, *target.keywords.requires):
            return True
        return feature in target.features and drawing.pick(*[True] * 4 * often, False, True)

    def _step(self, room: Room, requests: int) -> tuple[Request, ...]:
        """Past 7 requests the recipes repeat, with a period that no tile shares."""
        count = min(max(1, requests), 7)
        kinds = [self.beside] * count
        kinds[room.below(count)] = self.kind
        return tuple(_within(kind(room), limits_of(room.scope.target).max_length) for kind in kinds)


def _within(request: Request, most: int) -> Request:
    excess = max(0, request.length - most)
    return Request(request.length - excess, max(0, request.skipped - excess))


def _pool(
    target: Target,
    format: FormatName,
    size: int,
    requests: int,
    steps: Sequence[Sequence[Request]],
    gap: int,
) -> Pool:
    """With a page to spare. Long batches meet pages again, at an odd period."""
    needed = max(sum(len(s[i % len(s)].pages(size)) for i in range(requests)) for s in steps)
    pages = min(needed + 1, _MOST_SLOTS // size | 1)
    # Between two pages of a shared pool lie other layers', but not so many that it outgrows a case.
    return pools.pool_for(target, format, size, pages * size, min(gap, 2**26 // pages))


def reading_all(pool: Pool, target: Target, seed: int = 0) -> GatherCase:
    """For a chain that fills the cache: requests that between them read each slot of `pool` once.

    The caller checks the case against the target's limits.
    """
    limits, size = limits_of(target), pool.page_size
    requests = min(pool.pages, 3, limits.max_rows)
    shares = (len(range(first, pool.pages, requests)) for first in range(requests))
    step = tuple(Request(pages * size) for pages in shares)
    return GatherCase(
        pool,
        requests,
        (step,),
        gather_lengths="gather_lengths" in limits.requires,
        least_table_width=units_for(_CONTEXTS[0], size),
        seed=seed,
    )


def example(
    *batch: Request,
    each: str = "",
    pool: Callable[[Pool], Pool] = lambda pool: pool,
    **fields: Any,
) -> Callable[[Scope], Iterator[GatherCase]]:
    """A fixed batch, in the target's first format and page size, or in `each` of one of those."""

    def fitted(scope: Scope) -> Iterator[GatherCase]:
        target, limits = scope.target, limits_of(scope.target)
        skips = any(request.skipped for request in batch) or "gather_lengths" in limits.requires
        for format in formats_of(target)[: None if each == "format" else 1]:
            for size in limits.page_sizes[: None if each == "page_size" else 1]:
                near = _pool(target, format, size, len(batch), [batch], 0)
                case = GatherCase(pool(near), len(batch), (batch,), gather_lengths=skips, **fields)
                if refusal(case, target) is None:
                    yield case

    return fitted
