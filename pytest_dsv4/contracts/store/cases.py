"""A store case: a pool, what is fused, and a recipe for the values and the slots of each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Kind = Literal["ordinary", "spread", "edges", "ties", "zeros", "tiny-negatives"]
Order = Literal["scattered", "run", "ends"]
Norm = Literal["ordinary", "carrying"]
Rope = Literal["angles", "identity"]

MAX_TOKENS = 16384
MAX_STEPS = 8
MAX_RATIO = 128
MAX_POSITIONS = 2**20
GROUPS_IN_THE_TABLE = 16
KEY_WIDTH = 128
EXPONENTS = range(-133, 118)
"""From bf16's least, to where a Hadamard matrix's sums could overflow."""
NORMED_EXPONENTS = range(-40, 41)
"""Their squares are far inside fp32."""

_KINDS: dict[Kind, str] = {
    "ordinary": "ordinary values",
    "spread": "values of many sizes",
    "edges": "groups whose largest value nears a change of scale",
    "ties": "values at and beside ties",
    "zeros": "groups of zeros, and zeros among values",
    "tiny-negatives": "negatives that round to 0",
}
_ORDERS: dict[Order, str] = {
    "scattered": "scattered slots",
    "run": "a run of slots through shuffled pages",
    "ends": "the ends of the pool and of its pages",
}


@dataclass(frozen=True)
class Step:
    kind: Kind = "ordinary"
    exponent: int = 0
    """The largest values are near 2^exponent."""
    order: Order = "scattered"
    padding: int = 0
    """How many tokens have nothing to store. Their values are NaN."""
    trailing: bool = True
    """Whether those are the last tokens."""


@dataclass(frozen=True)
class StoreCase(KernelCase):
    tokens: int
    pool: Pool
    steps: tuple[Step, ...] = (Step(),)
    """One call each, into the same cache. It starts with an ordinary record in every slot."""
    norm: Norm | None = None
    """If "carrying", the values are signs, and the weight is the first step's recipe."""
    epsilon: float = 1e-6
    rope: Rope | None = None
    ratio: int = 1
    first_position: int = 0
    """The rows of `cos_sin` before this one hold nothing."""
    hadamard: bool = False
    padding_slot: int = -1
    """What padding names: -1, or 0 as a dummy."""
    spares_slot_0: bool = False
    """Whether only padding may name it."""
    gap: int = 0
    """Elements between two rows of `values`."""
    spare_rows: int = 0
    """Rows of `values` and `positions` past the last slot."""
    seed: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.tokens <= MAX_TOKENS, f"tokens must be 0 to {MAX_TOKENS}")
        fits = self.tokens + self.spares_slot_0 <= self.pool.slots >= 2
        require(fits, "the pool needs two slots, and one for each token beside any dummy")
        is_spared = self.padding_slot == -1 or (self.padding_slot == 0 and self.spares_slot_0)
        require(is_spared, "padding_slot must be -1, or 0 if that slot is spared")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        require(0 < self.epsilon <= 1, "epsilon must be above 0, and at most 1")
        require(1 <= self.ratio <= MAX_RATIO, f"ratio must be 1 to {MAX_RATIO}")
        require(self.rope or self.ratio == 1, "a ratio needs RoPE")
        inside = self.first_position in range(0, MAX_POSITIONS - self.angles + 1, self.ratio)
        require(inside, f"first_position must begin a group, with the table below {MAX_POSITIONS}")
        require(self.width == KEY_WIDTH or not self.hadamard, "only keys meet a Hadamard matrix")
        require(self.gap in range(0, 4097, 8), "gap must be a multiple of 8, up to 4096")
        require(0 <= self.spare_rows <= 2048, "spare_rows must be 0 to 2048")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        exponents = NORMED_EXPONENTS if self.norm == "ordinary" else EXPONENTS
        for step in self.steps:
            require(0 <= step.padding <= self.tokens, "padding must be 0 to tokens")
            within = step.exponent in exponents
            require(within, f"an exponent must be {exponents[0]} to {exponents[-1]}")
            in_a_void = self.pool.first_page and step.padding and self.padding_slot == 0
            require(not in_a_void, "far pages have no slot 0 for padding to name")

    @property
    def width(self) -> int:
        return self.pool.layout.width

    @property
    def rows(self) -> int:
        return self.tokens + self.spare_rows

    @property
    def angles(self) -> int:
        return GROUPS_IN_THE_TABLE * self.ratio

    def picture(self) -> Picture:
        stored = [[self.tokens - step.padding] for step in self.steps]
        return by_step("The batch", "call", "tokens to store", stored)

    def describe(self) -> str:
        parts = [
            f"{self.tokens} token{'s' * (self.tokens != 1)} into {self.pool.describe()}",
            *[f"RMSNorm with epsilon {self.epsilon:g}"] * bool(self.norm),
            *["signs for values, and the recipe in the weight"] * (self.norm == "carrying"),
            *["RoPE" + " by no angle" * (self.rope == "identity")] * bool(self.rope),
            *[f"ratio {self.ratio}"] * (self.ratio > 1),
            *[f"positions from {self.first_position}"] * bool(self.first_position),
            *["a Hadamard matrix"] * self.hadamard,
            *[f"rows {self.width + self.gap} apart"] * bool(self.gap),
            *[f"{self.spare_rows} rows past the last slot"] * bool(self.spare_rows),
        ]
        lines = [", ".join(parts)]
        for number, step in enumerate(self.steps, 1):
            line = f"{_KINDS[step.kind]} near 2^{step.exponent}, to {_ORDERS[step.order]}"
            if step.padding:
                who = f"the last {step.padding}" if step.trailing else f"{step.padding} of them"
                line += f"; {who} with NaN, and slot {self.padding_slot}"
            lines.append(f"step {number}: " * (len(self.steps) > 1) + line)
        return "\n".join(lines)
