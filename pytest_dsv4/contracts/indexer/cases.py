"""An indexer case: shapes, a seed, and the length of each request in each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.formats import FORMATS, Format, IndexerFormat
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Values = Literal["ordinary", "exact", "fine"]
Tail = Literal["stale", "minus-one", "wild"]

MAX_TOKENS = 16384
MAX_HEADS = 128
MAX_LENGTH = 2**20
MAX_SCORES = 2**25
MAX_FLAT_KEYS = 2**21
MAX_NEXT_N = 8
MAX_ROWS = 256
MAX_STEPS = 8


@dataclass(frozen=True)
class IndexerCase(KernelCase):
    requests: int
    heads: int
    max_seq_len: int
    steps: tuple[tuple[int, ...], ...]
    """One call each. Request i has `step[i % len(step)]` tokens of context, with those it sends.

    One below 0 is given as it is, for the length of each of its tokens.
    """
    pool: Pool | None = None
    flat_keys: int = 0
    """How many there are, in a case with no pool."""
    format: IndexerFormat = "indexer-fp8"
    per_request: int = 1
    """The tokens that each request sends. They are its last."""
    ratio: int = 1
    """Tokens of context for each key."""
    grouped: bool = False
    """Whether the block table has a row for each request, and not for each token."""
    values: Values = "ordinary"
    """With "fine" ones every dot product is exact, and with "exact" ones every score."""
    plain_scales: bool = False
    """Whether the keys' scales are any fp32 number, and not powers of two."""
    shared_pages: int = 0
    """How many of their first pages all requests have in common."""
    nan_unused: bool = False
    """Whether the slots that no token scores hold NaN, and not keys."""
    tail: Tail = "stale"
    """What the block table holds past a request's pages."""
    strided: bool = False
    masked: bool = False
    """Whether the columns past a length must hold -inf."""
    seed: int = 0
    key_exponent: int = 0
    weight_exponent: int = 0
    """The keys' scales, and the weights, are times 2 to these powers."""

    def __post_init__(self) -> None:
        largest = max(abs(self.key_exponent), abs(self.weight_exponent))
        require(largest <= 30, "key_exponent and weight_exponent must be -30 to 30")
        require(self.per_request >= 1, "per_request must be at least 1")
        require(0 <= self.tokens <= MAX_TOKENS, f"there must be 0 to {MAX_TOKENS} tokens")
        require(1 <= self.heads <= MAX_HEADS, f"heads must be 1 to {MAX_HEADS}")
        require(1 <= self.max_seq_len <= MAX_LENGTH, f"max_seq_len must be 1 to {MAX_LENGTH}")
        scores = self.tokens * self.max_seq_len
        require(scores <= MAX_SCORES, f"tokens x max_seq_len must be at most {MAX_SCORES}")
        require(1 <= self.ratio <= 128, "ratio must be 1 to 128")
        require(self.next_n <= MAX_NEXT_N, f"a group has at most {MAX_NEXT_N} tokens")
        require(0 <= self.shared_pages <= MAX_LENGTH, f"shared_pages must be 0 to {MAX_LENGTH}")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        plain = self.layout.scale == "fp32" and self.values != "exact"
        require(plain or not self.plain_scales, "plain scales are fp32, and are not exact")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        for step in self.steps:
            require(1 <= len(step) <= MAX_ROWS, f"a step has 1 to {MAX_ROWS} lengths")
            fits = min(step) >= -8 and max(step) // self.ratio <= self.max_seq_len
            require(fits, "a length must be from -8, and give max_seq_len keys at most")
        if self.pool:
            require(self.pool.format == self.format, "the pool must have the case's format")
            require(not self.flat_keys, "the keys are either paged or flat")
        else:
            fits = max(1, max(map(max, self.steps)) // self.ratio) <= self.flat_keys
            require(fits, "with no pool, flat_keys must hold the longest row, and a key at least")
            require(self.flat_keys <= MAX_FLAT_KEYS, f"flat_keys must be at most {MAX_FLAT_KEYS}")
            require(not self.grouped, "only a block table groups tokens")

    @property
    def tokens(self) -> int:
        return self.requests * self.per_request

    @property
    def next_n(self) -> int:
        return self.per_request if self.grouped else 1

    @property
    def layout(self) -> Format:
        return FORMATS[self.format]

    @property
    def table_rows(self) -> int:
        return self.tokens // self.next_n

    @property
    def table_width(self) -> int:
        return units_for(self.max_seq_len, self.pool.page_size) if self.pool else 0

    def contexts(self, step: int) -> list[int]:
        return [self.steps[step][i % len(self.steps[step])] for i in range(self.requests)]

    def keys_held(self, step: int) -> list[int]:
        """By each request."""
        return [max(0, context) // self.ratio for context in self.contexts(step)]

    def lengths(self, step: int) -> list[int]:
        """Each token sees the keys that were complete when it came."""
        return [
            context if context < 0 else max(0, context - later) // self.ratio
            for context in self.contexts(step)
            for later in reversed(range(self.per_request))
        ]

    def picture(self) -> Picture:
        lengths = [self.lengths(step) for step in range(len(self.steps))]
        return by_step("The batch", "token", "keys", lengths)

    def describe(self) -> str:
        each = f" of {self.per_request} tokens" * (self.per_request > 1)
        parts = [
            f"{self.requests} request{'s' * (self.requests != 1)}{each}",
            *[f"next_n {self.next_n}"] * self.grouped,
            f"{self.heads} heads, max_seq_len {self.max_seq_len}, {self.values} values",
            self.pool.describe() if self.pool else f"{self.flat_keys} flat {self.format} keys",
            *[f"keys times 2^{self.key_exponent}"] * bool(self.key_exponent),
            *[f"weights times 2^{self.weight_exponent}"] * bool(self.weight_exponent),
            *["plain scales"] * self.plain_scales,
            *[f"{self.shared_pages} shared pages"] * bool(self.shared_pages),
            *["NaN in unused slots"] * self.nan_unused,
            *[f"{self.tail} entries past a request's pages"] * (self.tail != "stale"),
            *["strided rows"] * self.strided,
            *["-inf due past each length"] * self.masked,
        ]
        lines = [", ".join(parts)]
        for number, step in enumerate(self.steps):
            lengths = self.lengths(number)[: len(step) * self.per_request]
            shown = ", ".join(map(str, lengths[:24])) + ", ..." * (len(lengths) > 24)
            prefix = f"step {number + 1}, " * (len(self.steps) > 1)
            lines.append(f"{prefix}lengths [{shown}]" + ", repeated" * (len(step) < self.requests))
        return "\n".join(lines)
