"""A router case: shapes, a seed, and recipes for the logits and the bias of each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Cell, Picture
from pytest_dsv4.core.validation import require

Place = Literal["scattered", "first", "last"]
Logits = Literal[
    "ramp", "noise", "few", "tied", "near", "offset", "sunken", "spike",
    "largest", "lowest", "plus-inf", "minus-inf", "nan",
]  # fmt: skip
Bias = Literal[
    "zero", "noise", "constant", "steps", "narrow", "negative", "offset", "far-offset",
    "huge", "lowest", "plus-inf", "minus-inf", "nan",
]  # fmt: skip
IndexType = Literal["int32", "int64"]
View = Literal["row-stride", "column-stride", "bias-stride", "packed-stride"]

MAX_ROWS = 32768
MAX_VOCABULARY = 2**18
MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_SHARED = 8
MAX_STEPS = 8
MAX_PALETTE = 8
MAX_LEVEL = 2**36
MAX_STRIDE = 8192
NON_FINITE = ("plus-inf", "minus-inf", "nan")

_LOGITS: dict[Logits, str] = {
    "ramp": "distinct logits, {above} just above {level}",
    "noise": "bell-shaped logits around {level}",
    "few": "logits of three values, from {level} up",
    "tied": "{band} equal logits near {level}, {above} above them",
    "near": "{band} logits {ulps} ulps apart near {level}, {above} above them",
    "offset": "{band} logits whose scores the bias evens out, {above} above them",
    "sunken": "{above} logits just above {level}, the rest below -3",
    "spike": "{band} logits near {level}, the rest ordinary",
    "largest": "{band} logits of the largest finite value, the rest ordinary",
    "lowest": "{band} logits of the lowest finite value, the rest ordinary",
    "plus-inf": "{band} logits of +inf, the rest ordinary",
    "minus-inf": "{band} logits of -inf, the rest ordinary",
    "nan": "{band} logits of NaN, the rest ordinary",
}
_BIAS: dict[Bias, str] = {
    "zero": "bias 0",
    "noise": "bias in [-0.5, 0.5)",
    "constant": "bias 7",
    "steps": "bias 0, 0.25 or 0.5",
    "narrow": "bias in [6.8, 7.1)",
    "negative": "bias in [-6, -5)",
    "offset": "bias that brings those sums to 8",
    "far-offset": "bias that brings those sums to 200",
    "huge": "bias of either sign up to 2^100",
    "lowest": "bias of the lowest finite value on all but {spared} experts",
    "plus-inf": "bias +inf on all but {spared} experts",
    "minus-inf": "bias -inf on all but {spared} experts",
    "nan": "bias NaN on all but {spared} experts",
}


@dataclass(frozen=True)
class Row:
    """In rank order a row is `above` clear winners, a `band` of special logits, then the rest."""

    logits: Logits = "ramp"
    level: int = 0
    above: int = 0
    band: int = 0
    ulps: int = 0
    place: Place = "scattered"
    """Where the highest ranks lie."""

    def __post_init__(self) -> None:
        require(abs(self.level) <= MAX_LEVEL, f"level must be within {MAX_LEVEL} of 0")
        for name in ("above", "band", "ulps"):
            require(0 <= getattr(self, name) <= MAX_EXPERTS, f"{name} must be 0 to {MAX_EXPERTS}")

    def describe(self) -> str:
        text = _LOGITS[self.logits].format(**vars(self))
        return text if self.place == "scattered" else f"{text}, placed {self.place}"


@dataclass(frozen=True)
class Step:
    palette: tuple[Row, ...]
    """Row i is made by recipe `i % len(palette)`, with a salt of its own."""
    bias: Bias = "zero"
    spared: int = 0
    """How many experts keep an ordinary bias, where the others get a special one."""
    live: int | None = None
    """None for no `live_rows`."""

    def __post_init__(self) -> None:
        require(1 <= len(self.palette) <= MAX_PALETTE, f"a palette has 1 to {MAX_PALETTE} rows")
        require(0 <= self.spared <= MAX_EXPERTS, f"spared must be 0 to {MAX_EXPERTS}")

    def describe(self) -> list[str]:
        count = len(self.palette)
        live = "" if self.live is None else f", {self.live} live rows"
        rows = (
            ["every row"] if count == 1 else [f"rows {i}, {i + count}, ..." for i in range(count)]
        )
        lines = (f"{name}: {row.describe()}" for name, row in zip(rows, self.palette, strict=True))
        return [_BIAS[self.bias].format(spared=self.spared) + live, *lines]


@dataclass(frozen=True)
class Strides:
    """In elements. 0 means as in a contiguous tensor."""

    row: int = 0
    column: int = 0
    bias: int = 0
    packed: int = 0

    def __post_init__(self) -> None:
        fit = all(0 <= stride <= MAX_STRIDE for stride in vars(self).values())
        require(fit, f"each stride must be 0 to {MAX_STRIDE}")

    def views(self) -> list[View]:
        names: tuple[View, ...] = ("row-stride", "column-stride", "bias-stride", "packed-stride")
        return [name for name, stride in zip(names, vars(self).values(), strict=True) if stride]


@dataclass(frozen=True)
class RouterCase(KernelCase):
    rows: int
    experts: int
    top_k: int
    steps: tuple[Step, ...]
    """One call each, through the same buffers."""
    scale: float = 1.5
    dtype: Dtype = "float32"
    bias_dtype: Dtype = "float32"
    strides: Strides = Strides()
    packed: bool = False
    nan_padding: bool = False
    """Whether the rows that are not live hold NaN."""
    seed: int = 0
    vocabulary: int = 0
    """The rows of the hash table, or 0 to route by score."""
    index_dtype: IndexType = "int32"
    """Of the token ids."""
    table_dtype: IndexType | None = None
    """None for that of the token ids."""
    padding_tokens: tuple[int, ...] = ()
    """The token ids that the rows which are not live hold in turn. They may be out of range."""
    shared_experts: int = 0
    plain_softplus: bool = False
    """Whether a score need only be as accurate as `log(1 + exp(x))` makes it."""

    def __post_init__(self) -> None:
        require(0 <= self.rows <= MAX_ROWS, f"rows must be 0 to {MAX_ROWS}")
        require(1 <= self.experts <= MAX_EXPERTS, f"experts must be 1 to {MAX_EXPERTS}")
        most = min(self.experts, MAX_TOP_K)
        require(1 <= self.top_k <= most, f"top_k must be 1 to {most}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        require(2**-10 <= self.scale <= 2**10, "scale must be 2^-10 to 2^10")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        require(0 <= self.vocabulary <= MAX_VOCABULARY, f"vocabulary must be 0 to {MAX_VOCABULARY}")
        lives = {step.live for step in self.steps}
        require(
            lives == {None} or all(live is not None and 0 <= live <= self.rows for live in lives),
            "live must be 0 to rows in every step, or be given in none",
        )
        row, column = self.logit_strides
        require(
            row >= self.experts * column or column >= self.rows * row,
            "the logits overlap in memory",
        )
        require(0 <= self.shared_experts <= MAX_SHARED, f"shared_experts must be 0 to {MAX_SHARED}")
        require(self.strides.packed == 0 or self.strides.packed >= self.columns, "packed overlaps")
        if self.padding_tokens:
            require(self.vocabulary and self.padded, "padding_tokens need a vocabulary, and live")
            bound = 2**31 if self.index_dtype == "int32" else 2**63
            fit = all(-bound <= token < bound for token in self.padding_tokens)
            require(fit, f"each of padding_tokens must fit {self.index_dtype}")
            require(
                len(self.padding_tokens) <= MAX_PALETTE, f"at most {MAX_PALETTE} padding_tokens"
            )

    @property
    def columns(self) -> int:
        return self.top_k + self.shared_experts

    @property
    def index_types(self) -> tuple[IndexType, IndexType]:
        """Of the token ids, and of the hash table."""
        return self.index_dtype, self.table_dtype or self.index_dtype

    @property
    def logit_strides(self) -> tuple[int, int]:
        column = self.strides.column or 1
        return self.strides.row or self.experts * column, column

    @property
    def padded(self) -> bool:
        return self.steps[0].live is not None

    def picture(self) -> Picture:
        step = self.steps[0]
        live = self.rows if step.live is None else step.live
        cells = (
            Cell(step.palette[row % len(step.palette)].logits, "right")
            if row < live
            else Cell("padding", "missed")
            for row in range(min(self.rows, 64))
        )
        return Picture("The batch's first rows", cells=tuple(cells) or (Cell("no rows"),))

    def describe(self) -> str:
        of_ids, of_table = self.index_types
        parts = [
            f"{self.rows} row{'s' * (self.rows != 1)}, top {self.top_k} of {self.experts}",
            *[f"{self.shared_experts} shared"] * bool(self.shared_experts),
            f"scale {self.scale}, {self.dtype} logits, {self.bias_dtype} bias",
            *(f"{name} stride {stride}" for name, stride in vars(self.strides).items() if stride),
            *[f"an {of_table} hash table of {self.vocabulary}"] * bool(self.vocabulary),
            *[f"{of_ids} token ids"] * (of_ids != of_table),
            *(f"token {token} in the padding" for token in self.padding_tokens),
            *["packed"] * self.packed,
            *["NaN in the padding"] * self.nan_padding,
        ]
        lines = [", ".join(parts)]
        for number, step in enumerate(self.steps, 1):
            prefix = f"step {number}, " if len(self.steps) > 1 else ""
            lines += [prefix + line for line in step.describe()]
        return "\n".join(lines)
