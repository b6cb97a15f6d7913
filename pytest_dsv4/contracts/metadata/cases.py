"""A metadata case: an engine's fixed sizes, and one or more decode batches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

BLOCK_SIZE = 256
"""Tokens that one entry of a block table covers, for a target that is not told."""
MAX_CONTEXT = 2**20
MAX_NEXT_N = 8
MAX_REQUESTS = 2048
MAX_TOKENS = 16384
MAX_RATIO = 256
MAX_STEPS = 8
MAX_TABLE_STRIDE = 2**17
LEAST_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Batch:
    lengths: tuple[int, ...]
    """Each request's length, drafts included."""
    queries: tuple[int, ...]
    """Each request's tokens in this step, as the device has them."""
    num_tokens: int
    """Their sum, or more if the batch is padded to a graph's bucket."""
    max_query_len: int
    cpu_queries: tuple[int, ...] | None = None
    """The host's copy of `queries`, where that differs."""

    def __post_init__(self) -> None:
        require(len(self.lengths) == len(self.queries), "lengths and queries must pair up")
        require(
            all(0 <= n <= MAX_CONTEXT for n in self.lengths), f"lengths must be 0 to {MAX_CONTEXT}"
        )
        require(
            all(0 <= query <= self.max_query_len for query in (*self.queries, *self.on_host)),
            "queries must be 0 to max_query_len",
        )
        require(sum(self.queries) <= self.num_tokens, "num_tokens is less than the queries' sum")
        require(
            (len(self.on_host), sum(self.on_host)) == (len(self.queries), sum(self.queries)),
            "cpu_queries must have the count and the sum of queries",
        )

    @property
    def on_host(self) -> tuple[int, ...]:
        return self.queries if self.cpu_queries is None else self.cpu_queries

    @property
    def shape(self) -> tuple[int, int, int]:
        """Batches of one shape share a graph."""
        return len(self.lengths), self.num_tokens, self.max_query_len

    @property
    def uniform(self) -> bool:
        """Every request has `max_query_len` tokens, though those of padding may go uncounted."""
        depth = self.max_query_len
        counted = tuple(itertools.takewhile(bool, self.queries))
        in_order = set(counted) <= {depth} and sum(counted) == sum(self.queries)
        return in_order and self.num_tokens == len(self.queries) * depth

    @property
    def has_added_tokens(self) -> bool:
        """Every request has `max_query_len` tokens, and tokens of no request follow."""
        return {*self.queries} == {self.max_query_len} and self.num_tokens > sum(self.queries)

    def for_capture(self) -> Batch:
        """Engines capture on a batch in which every request has its tokens."""
        if not self.uniform:
            return self
        depth = self.max_query_len
        lengths = tuple(max(length, depth) for length in self.lengths)
        return Batch(lengths, (depth,) * len(lengths), self.num_tokens, depth)

    def describe(self) -> str:
        text = f"lengths {_listed(self.lengths)}, query lengths {_listed(self.queries)}"
        text += f" (CPU copy {_listed(self.cpu_queries)})" if self.cpu_queries else ""
        return f"{text}, {self.num_tokens} tokens"


@dataclass(frozen=True)
class MetadataCase(KernelCase):
    next_n: int
    max_requests: int
    max_tokens: int
    steps: tuple[Batch, ...]
    compress_ratio: int = 1
    table_width: int = 0
    """0 for no block table."""
    table_stride: int = 0
    block_size: int = BLOCK_SIZE
    prefills: bool = False
    """Whether a request may have more than `next_n` tokens."""

    def __post_init__(self) -> None:
        require(1 <= self.next_n <= MAX_NEXT_N, f"next_n must be 1 to {MAX_NEXT_N}")
        require(1 <= self.max_requests <= MAX_REQUESTS, f"max_requests must be 1 to {MAX_REQUESTS}")
        require(1 <= self.max_tokens <= MAX_TOKENS, f"max_tokens must be 1 to {MAX_TOKENS}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        require(1 <= self.compress_ratio <= MAX_RATIO, f"compress_ratio must be 1 to {MAX_RATIO}")
        require(
            0 <= self.table_width <= self.table_stride <= MAX_TABLE_STRIDE,
            f"table_stride must be from table_width to {MAX_TABLE_STRIDE}",
        )
        least = LEAST_BLOCK_SIZE
        require(least <= self.block_size <= 1024, f"block_size must be {least} to 1024")
        for batch in self.steps:
            require(len(batch.lengths) <= self.max_requests, "a step has more than max_requests")
            require(batch.num_tokens <= self.max_tokens, "a step has more than max_tokens")
            deepest = self.max_tokens if self.prefills else self.next_n
            require(0 <= batch.max_query_len <= deepest, "max_query_len must be 0 to next_n")
            covered = self.blocks_for(max(batch.lengths, default=0)) <= self.table_width
            require(covered or not self.table_width, "a request is longer than the block table")

    @property
    def max_starts(self) -> int:
        return self.max_requests + 1

    def blocks_for(self, length: int) -> int:
        return units_for(length, self.block_size)

    def picture(self) -> Picture:
        return by_step("The batch", "request", "length", [batch.lengths for batch in self.steps])

    def describe(self) -> str:
        head = f"next_n {self.next_n}, at most {self.max_requests} requests"
        head += f", compress ratio {self.compress_ratio}" if self.compress_ratio > 1 else ""
        if self.table_width:
            head += f", block table {self.table_width} wide with stride {self.table_stride}"
        head += f", blocks of {self.block_size}" if self.block_size != BLOCK_SIZE else ""
        prefix = "step {}: " if len(self.steps) > 1 else ""
        steps = (prefix.format(n) + batch.describe() for n, batch in enumerate(self.steps, 1))
        return "\n".join((head, *steps))


def _listed(numbers: tuple[int, ...], most: int = 12) -> str:
    more = f", and {len(numbers) - most} more" if len(numbers) > most else ""
    return f"[{', '.join(map(str, numbers[:most]))}{more}]"
