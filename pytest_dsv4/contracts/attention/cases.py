"""An attention case: shapes, a seed, and a recipe for the rows of indices in each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Holes = Literal["trailing", "leading", "scattered", "middle"]
Past = Literal["minus-one", "unnamed", "wild"]
Cache = Literal["spikes", "dense"]
Junk = Literal["large", "nan", "none"]

WIDTH = 512
FP8_WIDTH = 448
DATA_BYTES, SCALE_BYTES = 576, 8
SLOT_BYTES = DATA_BYTES + SCALE_BYTES
PADDED_HEADS = 64

MAX_TOKENS = 256
MAX_HEADS = 128
MAX_K = 4096
MAX_SLOTS = 16384
MAX_SCORES = 2**25
MAX_PAGE_SIZE = 1024
MAX_STEPS = 8

_PAST: dict[Past, str] = {
    "minus-one": "-1",
    "unnamed": "slots that nothing else names",
    "wild": "indices far out of range",
}


@dataclass(frozen=True)
class Row:
    """Of the first `length` entries, `keys` name distinct slots and the others are -1."""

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
class AttentionCase:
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

    def __post_init__(self) -> None:
        require(0 <= self.tokens <= MAX_TOKENS, f"tokens must be 0 to {MAX_TOKENS}")
        most = PADDED_HEADS if self.padded else MAX_HEADS
        require(1 <= self.heads <= most, f"heads must be 1 to {most}")
        require(1 <= self.k <= MAX_K, f"k must be 1 to {MAX_K}")
        require(2 <= self.slots <= MAX_SLOTS, f"slots must be 2 to {MAX_SLOTS}")
        scores = self.tokens * self.heads * self.slots
        require(scores <= MAX_SCORES, f"tokens x heads x slots must be at most {MAX_SCORES}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        require(2**-8 <= self.scale <= 1, "scale must be 2^-8 to 1")
        require(abs(self.sharpness) <= 8, "sharpness must be -8 to 8")
        require(abs(self.shift) <= 1, "shift must be -1, 0 or 1")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        self._check_pages()
        for step in self.steps:
            require(1 <= len(step) <= MAX_TOKENS, f"a step has 1 to {MAX_TOKENS} rows")
            for row in step:
                require(0 <= row.keys <= row.length <= self.k, "a row needs keys <= length <= k")
                require(self.lengths or row.length == self.k, "with no lengths, each must be k")
                require(row.keys <= self.pool, "a row has more keys than there are slots for")

    def _check_pages(self) -> None:
        size, least = self.page_size, self.page_size * SLOT_BYTES
        require(0 <= size <= MAX_PAGE_SIZE, f"page_size must be 0 to {MAX_PAGE_SIZE}")
        require(not size or self.slots % size == 0, "slots must be a multiple of page_size")
        require(
            least <= self.page_stride <= 2 * least + 8192 * bool(size)
            and self.page_stride % 2 == 0,
            "page_stride must be even, and at least a page's bytes but not far more",
        )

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
        paged = f"pages of {self.page_size} with stride {self.page_stride}"
        parts = [
            f"{self.tokens} token{'s' * (self.tokens != 1)}",
            f"{self.heads} heads" + f" padded to {PADDED_HEADS}" * self.padded,
            f"k {self.k}, scale {self.scale:.4g}",
            f"{self.slots} slots of {self.cache} in {paged if self.page_size else 'bf16'}",
            *["NaN in unnamed slots"] * (self.junk == "nan"),
            *[f"queries times 2^{self.sharpness}"] * bool(self.sharpness),
            *[f"scores near {128 * self.shift}"] * bool(self.shift),
            *["a sink"] * self.sink,
            *["strided q and indices"] * self.strided,
        ]
        lines = [", ".join(parts)]
        for number, step in enumerate(self.steps, 1):
            prefix = f"step {number}, " if len(self.steps) > 1 else ""
            for first, row in enumerate(step):
                who = f"tokens {first}, {first + len(step)}, ..." if step[1:] else "every token"
                lines.append(f"{prefix}{who}: {row.describe(self.k)}")
        return "\n".join(lines)
