"""An attention case: shapes, a seed, and a recipe for the rows of indices in each step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pytest_dsv4.contracts.formats import BESIDE, FORMATS, AttentionFormat
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Holes = Literal["trailing", "leading", "scattered", "middle"]
Past = Literal["minus-one", "unnamed", "wild"]
Cache = Literal["spikes", "dense"]
Junk = Literal["large", "nan", "none"]

WIDTH = 512
FP8_WIDTH = 448
PADDED_HEADS = 64

MAX_TOKENS = 16384
MAX_HEADS = 128
MAX_QUERIES = 2**19
MAX_K = 8320
MAX_SLOTS = 32768
MAX_SCORES = 2**28
MAX_PAGE_SIZE = 1024
MAX_PAGE_BYTES = 2**28
MAX_OFFSET = 2**34
MAX_ROWS = 256
MAX_STEPS = 8

_PAST: dict[Past, str] = {
    "minus-one": "-1",
    "unnamed": "slots that nothing else names",
    "wild": "indices far out of range",
}


@dataclass(frozen=True)
class Row:
    """Of the first `length` entries, `keys` name distinct slots and the others are -1.

    With a length below 0 the token only pads the batch, and its output is free.
    """

    keys: int
    length: int
    holes: Holes = "trailing"
    past: Past = "minus-one"
    """What the entries past the length hold."""

    def describe(self, k: int) -> str:
        text = f"{self.keys} keys"
        if self.keys < self.length:
            text += f" and {self.length - self.keys} {self.holes} -1"
        return (
            text if self.length == k else f"length {self.length}: {text}, then {_PAST[self.past]}"
        )


@dataclass(frozen=True)
class ExtraCache:
    """A second paged cache, with indices of its own. The fields mean what the case's do."""

    k: int
    slots: int
    steps: tuple[tuple[Row, ...], ...]
    page_size: int
    page_stride: int
    lengths: bool = False
    format: AttentionFormat = "v4"
    first_slot: int = 0


@dataclass(frozen=True)
class AttentionCase(KernelCase):
    tokens: int
    heads: int
    k: int
    slots: int
    steps: tuple[tuple[Row, ...], ...]
    """One call each, through the same buffers. Token i takes row `i % len(step)`."""
    scale: float = WIDTH**-0.5
    cache: Cache = "spikes"
    junk: Junk = "large"
    """What the slots that no key names hold."""
    names_ends: bool = False
    """Whether the first and the last slot can be keys."""
    sharpness: int = 0
    """The queries are 2^sharpness times their usual size."""
    shift: int = 0
    """All scores are raised by about 128 times this."""
    lengths: bool = False
    sink: bool = False
    padded: bool = False
    """Whether zero heads are added, up to 64."""
    strided: bool = False
    """Whether `q` and `indices` are slices of wider buffers."""
    page_size: int = 0
    """0 for the bf16 cache."""
    page_stride: int = 0
    seed: int = 0
    format: AttentionFormat = "v4"
    first_slot: int = 0
    """The slots before this one only push the others far into the cache."""
    extra: ExtraCache | None = None
    nan_heads: bool = False
    """Whether the heads that pad hold NaN, with a sink of 0."""
    strided_out: bool = False
    """Whether `out`, for a target that takes it, is a slice of a wider buffer."""
    exponent: int = 0
    """The values of a cache that is not FP4 are times 2 to this power."""

    def __post_init__(self) -> None:
        require(0 <= self.tokens <= MAX_TOKENS, f"tokens must be 0 to {MAX_TOKENS}")
        most = PADDED_HEADS if self.padded else MAX_HEADS
        require(1 <= self.heads <= most, f"heads must be 1 to {most}")
        require(1 <= self.k <= MAX_K, f"k must be 1 to {MAX_K}")
        require(2 <= self.slots <= MAX_SLOTS, f"slots must be 2 to {MAX_SLOTS}")
        queries = self.tokens * self.given_heads
        require(queries <= MAX_QUERIES, f"tokens x heads must be at most {MAX_QUERIES}")
        scores = self.tokens * self.heads * (self.slots + (self.extra.slots if self.extra else 0))
        require(scores <= MAX_SCORES, f"tokens x heads x slots must be at most {MAX_SCORES}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        require(2**-8 <= self.scale <= 1, "scale must be 2^-8 to 1")
        require(abs(self.sharpness) <= 8, "sharpness must be -8 to 8")
        require(abs(self.exponent) <= 8, "exponent must be -8 to 8")
        require(abs(self.shift) <= 1, "shift must be -1, 0 or 1")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        self._check_pages()
        for step in self.steps:
            require(1 <= len(step) <= MAX_ROWS, f"a step has 1 to {MAX_ROWS} rows")
            for row in step:
                fits = 0 <= row.keys <= max(0, row.length) and -8 <= row.length <= self.k
                require(fits, "a row needs keys <= length <= k, or no key and a length from -8")
                require(self.lengths or row.length == self.k, "with no lengths, each must be k")
                require(row.keys <= self.pool, "a row has more keys than there are slots for")
        if self.extra:
            self._check_extra(self.extra)

    def _check_extra(self, extra: ExtraCache) -> None:
        require(self.page_size and extra.page_size, "two caches must both be paged")
        require(len(self.second.steps) == len(self.steps), "both caches need the same steps")
        pairs = zip(self.steps, extra.steps, strict=True)
        keyless = all(
            not others[token % len(others)].keys
            for own, others in pairs
            for token in range(min(self.tokens, len(own) * len(others)))
            if own[token % len(own)].length < 0
        )
        require(keyless, "a token with a negative length can have no key in the extra cache")
        fits = extra.format in BESIDE.get(self.format, ())
        require(fits, f"a {extra.format} cache does not go beside a {self.format} one")

    def _check_pages(self) -> None:
        size, least = self.page_size, self.page_size * self.record_bytes
        require(0 <= size <= MAX_PAGE_SIZE, f"page_size must be 0 to {MAX_PAGE_SIZE}")
        require(not size or self.slots % size == 0, "slots must be a multiple of page_size")
        require(size or self.format == "v4", "only a paged cache has a format")
        most = MAX_PAGE_BYTES // self.pages if size else 0
        require(
            least <= self.page_stride <= most and self.page_stride % 2 == 0,
            f"page_stride must be even and hold a page, with {MAX_PAGE_BYTES} bytes in all at most",
        )
        require(self.first_slot % (size or 1) == 0, "first_slot must begin a page")
        offset = self.first_slot // size * self.page_stride if size else self.first_slot * 2 * WIDTH
        require(0 <= offset <= MAX_OFFSET, f"first_slot must lie 0 to {MAX_OFFSET} bytes in")

    @cached_property
    def second(self) -> AttentionCase:
        """The extra cache, as if it were the only one."""
        assert self.extra
        return replace(self, **vars(self.extra), extra=None)

    @property
    def caches(self) -> dict[str, AttentionCase]:
        """By the prefix of their inputs' names."""
        return {"": self, "extra_": self.second} if self.extra else {"": self}

    @property
    def record_bytes(self) -> int:
        return FORMATS[self.format].record_bytes

    @property
    def pool(self) -> int:
        """How many slots the keys are drawn from. An eighth are left for nothing to name."""
        return self.slots - max(2, self.slots // 8)

    @property
    def pages(self) -> int:
        return self.slots // self.page_size

    @property
    def given_heads(self) -> int:
        return PADDED_HEADS if self.padded else self.heads

    def picture(self) -> Picture:
        keys = [[step[i % len(step)].keys for i in range(self.tokens)] for step in self.steps]
        return by_step("The batch", "token", "keys", keys)

    def describe(self) -> str:
        parts = [
            f"{self.tokens} token{'s' * (self.tokens != 1)}",
            f"{self.heads} heads" + f" padded to {PADDED_HEADS}" * self.padded,
            *["NaN in the padding heads"] * self.nan_heads,
            f"k {self.k}, scale {self.scale:.4g}",
            self._describe_cache(),
            *["NaN in unnamed slots"] * (self.junk == "nan"),
            *[f"queries times 2^{self.sharpness}"] * bool(self.sharpness),
            *[f"the cache times 2^{self.exponent}"] * bool(self.exponent),
            *[f"scores near {128 * self.shift}"] * bool(self.shift),
            *["a sink"] * self.sink,
            *["strided q and indices"] * self.strided,
            *["a strided out"] * self.strided_out,
        ]
        lines = [", ".join(parts), *self._describe_rows()]
        if self.extra:
            lines.append(f"the extra cache: k {self.extra.k}, {self.second._describe_cache()}")
            lines += self.second._describe_rows()
        return "\n".join(lines)

    def _describe_cache(self) -> str:
        kind = "" if self.format == "v4" else f"{self.format} "
        paged = f"{kind}pages of {self.page_size} with stride {self.page_stride}"
        first = f" from slot {self.first_slot}" * bool(self.first_slot)
        return f"{self.slots} slots of {self.cache}{first} in {paged if self.page_size else 'bf16'}"

    def _describe_rows(self) -> list[str]:
        lines = []
        for number, step in enumerate(self.steps, 1):
            prefix = f"step {number}, " if len(self.steps) > 1 else ""
            for first, row in enumerate(step):
                who = f"tokens {first}, {first + len(step)}, ..." if step[1:] else "every token"
                lines.append(f"{prefix}{who}: {row.describe(self.k)}")
        return lines
