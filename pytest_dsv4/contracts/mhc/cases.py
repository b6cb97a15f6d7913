"""An mHC case: the parts that are called for, sizes, and recipes for the weights and the tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Cell, Picture
from pytest_dsv4.core.validation import require

Values = Literal["noise", "sparse", "single", "edges", "outliers", "zero", "nan"]
Weights = Literal["dense", "sparse"]
Base = Literal["noise", "diagonal", "triangular", "closed", "huge"]
Only = Literal["layer_input", "mixes"]

MAX_TOKENS = 16384
MIN_HIDDEN, MAX_HIDDEN = 8, 16384
MAX_STEPS = 8
MAX_PALETTE = 8

_VALUES: dict[Values, str] = {
    "noise": "bell-shaped values",
    "sparse": "about 32 values among zeros",
    "single": "one value among zeros",
    "edges": "zeros but for 4 values at each end of a stream",
    "outliers": "bell-shaped values, about 32 of them 256 times as large",
    "zero": "zeros",
    "nan": "NaN",
}
_BASES: dict[Base, str] = {
    "noise": "a base within 2 of 0",
    "diagonal": "a base that favours comb's diagonal",
    "triangular": "a base that makes comb nearly triangular, and slow to balance",
    "closed": "a base that closes the gates",
    "huge": "a base of up to 128, of either sign",
}


@dataclass(frozen=True)
class Parts:
    """What a target does, and so what it is given and what it returns."""

    projects: bool = True
    posts: bool = False
    """It begins with a post step."""
    embeds: bool = False
    """It begins by copying the embedding to each stream."""
    carries: bool = False
    """It collapses by the previous sublayer's pre-mix, as V4.1 does."""
    only: Only | None = None
    """Of what a pre step gives."""

    def __post_init__(self) -> None:
        require(not (self.posts and self.embeds), "the first layer follows no post step")
        require(self.projects or not self.only, "only= chooses among a pre step's results")

    @property
    def results(self) -> list[str]:
        """In their order. With nothing else to do, a target collapses the streams to their mean."""
        renews, mixes = self.posts or self.embeds, self.projects and self.only != "layer_input"
        due = {
            "new_streams": renews,
            "layer_input": (self.projects or self.carries or not renews) and self.only != "mixes",
            "next_post": mixes,
            "next_comb": mixes,
            "next_pre": mixes and (self.carries or self.only == "mixes"),
        }
        return [name for name, is_due in due.items() if is_due]


@dataclass(frozen=True)
class Token:
    values: Values = "noise"
    exponent: int = 0
    """Its streams, and its `x`, are about 2 to this power."""

    def __post_init__(self) -> None:
        require(-40 <= self.exponent <= 20, "exponent must be -40 to 20")

    def describe(self) -> str:
        return _VALUES[self.values] + f", times 2^{self.exponent}" * bool(self.exponent)


@dataclass(frozen=True)
class MhcCase(KernelCase):
    tokens: int
    hidden: int
    steps: tuple[tuple[Token, ...], ...]
    """One call each. Token i is made by recipe `i % len(step)`, whatever the batch's size."""
    parts: Parts = Parts()
    normed: bool = False
    fn: Weights = "dense"
    """Either way, each projection of a token is about 1."""
    gain: int = 0
    """Each `scale` is about 2 to this power."""
    base: Base = "noise"
    norm_eps: float = 1e-6
    seed: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.tokens <= MAX_TOKENS, f"tokens must be 0 to {MAX_TOKENS}")
        fits = MIN_HIDDEN <= self.hidden <= MAX_HIDDEN
        require(fits, f"hidden must be {MIN_HIDDEN} to {MAX_HIDDEN}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        fits = all(1 <= len(step) <= MAX_PALETTE for step in self.steps)
        require(fits, f"a step has 1 to {MAX_PALETTE} recipes")
        require(-20 <= self.gain <= 8, "gain must be -20 to 8")
        require(1e-30 <= self.norm_eps <= 1, "norm_eps must be 1e-30 to 1")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        require("layer_input" in self.parts.results or not self.normed, "there is nothing to norm")

    @property
    def width(self) -> int:
        return 4 * self.hidden

    @property
    def given(self) -> list[str]:
        """`x` comes with `post` and `comb`, and `fn` with `scale` and `base`."""
        parts = self.parts
        optional = {"x": parts.posts, "fn": parts.projects, "pre_mix": parts.carries}
        named = [name for name, on in {**optional, "norm_weight": self.normed}.items() if on]
        return ["embedding" if parts.embeds else "streams", *named]

    def picture(self) -> Picture:
        step = self.steps[0]
        kinds = (step[token % len(step)].values for token in range(min(self.tokens, 64)))
        cells = tuple(Cell(kind, "missed" if kind == "nan" else "right") for kind in kinds)
        return Picture("The batch's first tokens", cells=cells or (Cell("no tokens"),))

    def describe(self) -> str:
        size = f"{self.tokens} token{'s' * (self.tokens != 1)}, {self.hidden} wide"
        lines = [f"{size}: from {', '.join(self.given)} to {', '.join(self.parts.results)}"]
        if self.parts.projects:
            lines.append(f"a {self.fn} fn, scales near 2^{self.gain}, {_BASES[self.base]}")
        for number, step in enumerate(self.steps, 1):
            prefix = f"step {number}, " if self.steps[1:] else ""
            for first, token in enumerate(step[: self.tokens]):
                which = f"tokens {first}, {first + len(step)}, ..." if step[1:] else "every token"
                lines.append(f"{prefix}{which}: {token.describe()}")
        return "\n".join(lines)
