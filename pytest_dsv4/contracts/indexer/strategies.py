"""Strategies for indexer cases, and the building of fixed ones for a target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hypothesis import strategies as st

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.formats import IndexerFormat
from pytest_dsv4.contracts.indexer.cases import MAX_TOKENS, IndexerCase
from pytest_dsv4.contracts.indexer.limits import (
    OFFERED,
    formats_of,
    groups_of,
    limits_of,
    refusal,
    sources_of,
)
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target

_PIECE = 256
"""Kernels share out their work in pieces of about this many keys."""
_FEW_TOKENS, _UNCROWDED = 32, 64 * _PIECE
"""Beyond so many tokens or keys, a paged row is empty only where the clause asks for one. A fault
with empty rows in a crowded batch then fails its own clause, and not others now and then."""
MUCH_WORK = (133, 400, 132, 600, 149, 400, 131, 171, 600, 265, 109, 149)
"""In pieces: near the SMs of an H100, an A100, a B200 and an RTX 5090, and several times that."""


@dataclass(frozen=True)
class Room(Drawing):
    on_gpu: bool
    soak: bool

    def sized(self, anywhere: Sequence[int], gpu: Sequence[int], soak: Sequence[int] = ()) -> int:
        more = (*gpu, *soak) if self.soak else gpu
        return self.pick(*anywhere, *(more if self.on_gpu else ()))


Kind = Callable[[Room], int]
"""Draws how many keys a request has."""


def empty(room: Room) -> int:
    return 0


def negative(room: Room) -> int:
    return -1 - room.below(5)


def short(room: Room) -> int:
    return 1 + room.below(room.pick(8, 64))


def at_an_edge(room: Room) -> int:
    return room.sized((64, 256, 32, 128, 512), (384, 768, 1024, 2048)) + room.pick(1, 0, -1)


def several_pages(room: Room) -> int:
    return 129 + room.below(room.sized((128, 400), (1000, 2000)))


def long(room: Room) -> int:
    """Past the 32 pieces whose pages one warp can hold, and past what 15 and 16 bits count."""
    least = room.sized((8192, 32768, 65536), (16384, 131072, 262144), (2**19, 2**20))
    return least + room.pick(1, 300, 0)


LIVE = one_of(short, several_pages, at_an_edge)
ANY = one_of(LIVE, LIVE, empty)


@dataclass(frozen=True)
class Batches:
    """Cases whose every step has a request of the kind under test, among others in any order."""

    kind: Kind = LIVE
    beside: Kind = LIVE
    requests: tuple[int, ...] = (1, 2, 3)
    gpu_requests: tuple[int, ...] = (5, 8, 17, 33)
    """More choices there."""
    work: tuple[int, ...] = ()
    """If any, there are as many requests as make one of these numbers of pieces."""
    per_request: tuple[int, ...] = (1, 1, 1, 2)
    groups_only: bool = False
    odd_groups: bool = True
    prefill: bool = False
    steps: tuple[int, ...] = (1,)
    dummy_first: bool = False
    """The first step is often one key a request or none, like a batch that an engine captures."""
    full: bool = False
    """`max_seq_len` is the longest length, and not whole pages."""
    source: str | None = None
    formats: tuple[IndexerFormat, ...] = OFFERED
    gaps: tuple[int, ...] = (0,)
    far: bool = False
    choices: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For other fields of the case."""

    def __call__(self, scope: Scope) -> st.SearchStrategy[IndexerCase]:
        on_gpu, soak = scope.on_gpu, scope.profile == "soak"
        return drawn(lambda drawing: self._case(Room(drawing.choices, on_gpu, soak), scope))

    def _case(self, room: Room, scope: Scope) -> IndexerCase:
        target, limits, pick = scope.target, limits_of(scope.target), room.pick
        paged = (self.source or pick(*sources_of(target))) == "paged_keys"
        size = pick(*limits.page_sizes) if paged else 0
        per_request, grouped = self._tokens_of_a_request(room, target, paged)
        ratios = [r for r in (1, 4, 2) if not scope.model or r in scope.model.ratios] or [1]
        ratio = pick(*ratios) if per_request > 1 else 1
        requests = room.sized(self.requests, self.gpu_requests)
        steps = [self._step(room, requests) for _ in range(pick(*self.steps))]
        if self.dummy_first and pick(True, False):
            steps[0] = [pick(1, 0)]
        if self.prefill:
            steps = [[keys + per_request // ratio for keys in step] for step in steps]
        is_crowded = self.work or requests * per_request * max(map(max, steps)) > _UNCROWDED
        if paged and (is_crowded or requests * per_request > _FEW_TOKENS):
            least = 1 + units_for(per_request - 1, ratio)
            steps = [[max(keys, least) if keys > 0 else keys for keys in step] for step in steps]
        if self.work:
            rows = 1 if grouped else per_request
            requests = _requests_for(pick(*self.work, *(1100, 2100) * room.on_gpu), steps[0], rows)
        most = limits.max_length // (size or 64) * (size or 64)
        steps = [[min(keys, most) for keys in step] for step in steps]
        width = min(self._width(room, max(1, *map(max, steps)), size or 64), most)
        scores = (2**24 if room.soak else 2**22) if room.on_gpu else 2**19
        tokens = min(limits.max_rows, MAX_TOKENS, scores // width)
        per_request = per_request if grouped else min(per_request, tokens)
        requests = min(requests, max(1, tokens // per_request))
        if requests * per_request * 8 * width <= scores and room.on_gpu and not self.full:
            width = min(pick(width, width, 8 * width), most)  # a graph's is the model's longest
        phase, most_keys = room.below(ratio), 2**19 if room.on_gpu else 2**15
        if not paged:  # a plain kernel scores each token against them all, so vLLM caps that too
            most_keys = min(most_keys, scores // 2 // max(1, requests * per_request))
        return fitted(
            target,
            requests,
            tuple(tuple(k * ratio + phase if k > 0 else k for k in step) for step in steps),
            size,
            most_keys=most_keys,
            gap=pick(*self.gaps),
            far=(pick(2**32, 2**31), pick(False, True)) if self.far else None,
            format=pick(*(name for name in formats_of(target) if name in self.formats)),
            heads=pick(*limits.heads),
            max_seq_len=width,
            per_request=per_request,
            ratio=ratio,
            grouped=grouped,
            seed=room.below(256),
            **{name: pick(*options) for name, options in self.choices.items()},
        )

    def _tokens_of_a_request(self, room: Room, target: Target, paged: bool) -> tuple[int, bool]:
        """And whether they share a row of the table."""
        if self.prefill:
            return room.sized((257, 131, 300), (1025, 2048), (4097, 8192, 16384)), False
        groups = [n for n in groups_of(target) if paged and n <= limits_of(target).max_rows]
        groups = [n for n in groups if self.odd_groups or n in (2, 4, 8)]
        counts = [n for n in self.per_request if n in groups and self.groups_only]
        count = room.pick(*(counts or self.per_request))
        return count, count in groups and (self.groups_only or room.pick(True, False))

    def _step(self, room: Room, requests: int) -> list[int]:
        count = min(max(requests, 1), room.pick(3, 7, 5))
        keys = [self.beside(room) for _ in range(count - 1)]
        keys.insert((count // 2 + room.below(count)) % count, self.kind(room))
        return keys

    def _width(self, room: Room, longest: int, unit: int) -> int:
        return longest if self.full else round_up(longest, unit) + unit * room.pick(0, 1)


def _requests_for(pieces: int, step: Sequence[int], rows: int) -> int:
    """With `rows` rows of work each."""
    count = 0
    while pieces > 0 and count < MAX_TOKENS and max(step) > 0:
        pieces -= rows * units_for(step[count % len(step)], _PIECE)
        count += 1
    return max(count, len(step))


def fitted(
    target: Target,
    requests: int,
    steps: tuple[tuple[int, ...], ...],
    page_size: int,
    most_keys: int = 2**19,
    gap: int = 0,
    far: tuple[int, bool] | None = None,
    **fields: Any,
) -> IndexerCase:
    """Each request has its own keys, up to `most_keys` in all. With no page size they are flat."""
    longest = max(1, max(map(max, steps)) // fields.get("ratio", 1))
    usual = {"heads": min(limits_of(target).heads), "max_seq_len": round_up(longest, 64)}
    fields = {**usual, "format": formats_of(target)[0], "values": "exact", **fields}
    grouped = fields.pop("grouped", False)
    case = IndexerCase(requests, steps=steps, flat_keys=longest, **fields)
    held = max(
        sum(round_up(keys, page_size or 1) for keys in case.keys_held(step))
        for step in range(len(steps))
    )
    held = max(min(held, most_keys), longest)
    if not page_size:
        return replace(case, flat_keys=held + 5 * case.nan_unused)
    pool = pools.pool_for(target, case.format, page_size, held + page_size, gap)
    if pool.pages > 1024 and gap:
        pool = pools.pool_for(target, case.format, page_size, held + page_size, 1)
    pool = pools.far_away(pool, target, *far) if far else pool
    return replace(case, flat_keys=0, pool=pool, grouped=grouped)


def examples(*listed: Mapping[str, Any]) -> Callable[[Scope], Iterator[IndexerCase]]:
    """Arguments of `fitted`. Each is made for every source of keys that the target takes."""

    def cases(scope: Scope) -> Iterator[IndexerCase]:
        target = scope.target
        sizes = {"paged_keys": limits_of(target).page_sizes[0], "keys": 0}
        for example in listed:
            for size in {example.get("page_size", sizes[each]) for each in sources_of(target)}:
                grouped = size > 0 and example.get("per_request") in groups_of(target)
                case = fitted(target, **{**example, "page_size": size, "grouped": grouped})
                if refusal(case, target) is None:
                    yield case

    return cases


def chained(
    target: Target, tokens: int, longest: int, pool: pools.Pool, per_request: int = 1, seed: int = 0
) -> IndexerCase:
    """For a chain, which replaces `lengths` and `paged_keys` with what earlier stages give.

    The values are ordinary, every slot holds a key, and any length up to `longest` is legal. The
    table has a row for each token, which is the same for `per_request` of them.
    """
    (format,) = (name for name in OFFERED if name == pool.format)
    heads, steps = min(limits_of(target).heads), ((longest,),)
    requests = tokens // per_request
    return IndexerCase(requests, heads, longest, steps, pool, 0, format, per_request, seed=seed)
