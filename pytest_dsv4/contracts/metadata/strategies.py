"""Strategies for whole metadata cases, and the fitting of pinned ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.metadata import batches
from pytest_dsv4.contracts.metadata.batches import BatchKind, Engine
from pytest_dsv4.contracts.metadata.cases import BLOCK_SIZE, MAX_CONTEXT, Batch, MetadataCase
from pytest_dsv4.contracts.metadata.limits import (
    block_sizes_of,
    limits_of,
    ratios_of,
    refusal,
    takes_ragged,
)
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.core.clauses import Scope, allows, feature

Steps = Callable[[Engine], Sequence[Batch]]


def one(*kinds: BatchKind) -> Steps:
    return lambda engine: [engine.pick(*kinds)(engine)]


def then(first: BatchKind, *later: BatchKind) -> Steps:
    """`first`, then one to three steps of the `later` kinds."""

    def steps(engine: Engine) -> list[Batch]:
        rest = (engine.pick(*later)(engine) for _ in range(engine.pick(1, 2, 3)))
        return [first(engine), *rest]

    return steps


@dataclass(frozen=True)
class Decodes:
    steps: Steps
    least_next_n: int = 1
    """Where the target allows as much."""
    shortest: int = 1
    longest: tuple[int, ...] = (700, 700, 5000, MAX_CONTEXT)
    slots: tuple[int, ...] = (2, 3, 4, 6, 8, 33, 64, 100, 256)
    cpu_slots: tuple[int, ...] = (2, 3, 4, 6)
    at_request_limit: bool = False
    compressed: bool = False
    tabled: bool = False
    gaps: tuple[int, ...] = (0, 1, 3, 64)
    """After each row of the block table."""
    small_blocks: bool = False

    def __call__(self, scope: Scope) -> st.SearchStrategy[MetadataCase]:
        return drawn(lambda drawing: self.draw_case(drawing, scope))

    def draw_case(self, drawing: Drawing, scope: Scope, next_n: int = 0) -> MetadataCase:
        limits, pick = limits_of(scope.target), drawing.pick
        least = min(self.least_next_n, max(limits.next_n))
        next_n = next_n or pick(*sorted(n for n in limits.next_n if n >= least))
        slots = pick(*(self.slots if scope.on_gpu else self.cpu_slots))
        slots = min(slots, limits.max_requests)
        longest = min(pick(*self.longest), limits.max_context)
        ragged = takes_ragged(scope.target)
        told = ragged or "max_query_len" in scope.target.features
        chunks = (300, 2048, 8192, 16384) if scope.on_gpu else (300, 100)
        engine = Engine(
            drawing.choices, limits, ragged, next_n, slots, self.shortest, longest, told, chunks
        )
        steps = self.steps(engine)
        ratios = [ratio for ratio in ratios_of(scope.target) if ratio > 1 or not self.compressed]
        case = sized(
            next_n,
            steps,
            ratio=pick(ratios[0], *ratios),
            max_requests=slots + (0 if self.at_request_limit else pick(0, 5)),
        )
        sometimes = "block_table" in scope.target.features and pick(False, True)
        if self.tabled or sometimes or "block_table" in limits.requires:
            sizes = [
                n for n in block_sizes_of(scope.target) if n < BLOCK_SIZE or not self.small_blocks
            ]
            case = replace(case, block_size=pick(*sizes) if sizes[1:] else sizes[0])
            return with_table(case, spare=pick(0, 1, 2, 1030), gap=pick(*self.gaps))
        return case


def sized(next_n: int, steps: Sequence[Batch], ratio: int, max_requests: int) -> MetadataCase:
    max_tokens = max(max_requests * next_n, *(batch.num_tokens for batch in steps))
    prefills = any(batch.max_query_len > next_n for batch in steps)
    return MetadataCase(next_n, max_requests, max_tokens, tuple(steps), ratio, prefills=prefills)


def with_table(case: MetadataCase, spare: int = 0, gap: int = 0) -> MetadataCase:
    longest = max(1, *(n for batch in case.steps for n in batch.lengths), 1)
    width = case.blocks_for(longest) + spare
    return replace(case, table_width=width, table_stride=width + gap)


def example(
    next_n: int,
    *steps: tuple[Sequence[int], Sequence[int], int],
    ratio: int = 1,
    cpu_queries: tuple[int, ...] | None = None,
) -> MetadataCase:
    """Each step is its lengths, its query lengths and its tokens."""
    each = [
        Batch(tuple(lengths), tuple(queries), tokens, next_n, cpu_queries)
        for lengths, queries, tokens in steps
    ]
    return sized(next_n, each, ratio, max(len(batch.lengths) for batch in each))


def examples(
    *cases: MetadataCase, pad_length: int | None = None
) -> Callable[[Scope], Iterator[MetadataCase]]:
    """Those that are within the target's limits. `pad_length` is the padding that they use."""

    def fitted(scope: Scope) -> Iterator[MetadataCase]:
        limits = limits_of(scope.target)
        for case in cases if pad_length in (None, limits.pad_length) else ():
            needs_table = "block_table" in limits.requires and not case.table_width
            fitting = replace(case, block_size=block_sizes_of(scope.target)[0], table_width=0)
            if needs_table or case.table_width:
                fitting = with_table(fitting, gap=case.table_stride - case.table_width)
            if refusal(fitting, scope.target) is None:
                yield fitting

    return fitted


SHRINKING = example(2, ([9] * 8, [2] * 8, 16), ([5, 6, 0, 0, 0, 0, 0, 0], [2, 2] + [0] * 6, 16))
CHANGING = Decodes(then(batches.filled, batches.padded, batches.smaller, batches.filled))

STANDARD_CASES = {
    "leaves-inputs": Cases(Decodes(one(batches.full, batches.ragged)), weight=0.5),
    "no-tokens": Cases(
        Decodes(then(batches.no_tokens, batches.full, batches.no_tokens)),
        weight=0.25,
        limits=[allows("idle_batches")],
    ),
    "reused-buffers": Cases(CHANGING, pinned=examples(SHRINKING, pad_length=0)),
    "graph-replay": Cases(CHANGING, pinned=examples(SHRINKING, pad_length=0)),
    "current-stream": Cases(Decodes(one(batches.filled, batches.ragged)), weight=0.25),
    "strides": Cases(
        Decodes(one(batches.filled, batches.ragged), tabled=True, gaps=(1, 3, 64)),
        weight=0.25,
        limits=[feature("block_table")],
        sent_by="SGLang's `init_forward_metadata`, which reads the first columns of a wider table",
    ),
    "result-form": Cases(
        Decodes(one(batches.filled, batches.ragged, batches.any_depth), least_next_n=2), weight=0.5
    ),
}
