"""A top-k case: shapes, a seed, and a recipe for each row of each step."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Junk = Literal["large", "inf", "nan"]
Place = Literal["scattered", "first", "last", "tile-edges", "blocks"]
Scores = Literal[
    "spread",
    "signed",
    "noise",
    "close",
    "close-negative",
    "plateau",
    "zeros",
    "both-zeros",
    "huge",
    "tiny",
    "sunken",
    "lowest",
    "minus-inf",
    "plus-inf",
    "nan",
    "masked",
]
Litter = Literal["zeros", "ones", "noise", "counts"]

JUNK: dict[Junk, float] = {"large": 2.0**120, "inf": math.inf, "nan": math.nan}

MAX_K = 8192
MAX_ROWS = 32768
MAX_RECIPES = 128
WORKSPACE_BYTES = 2**20
MAX_WIDTH = 2**20
MAX_STEPS = 8
MAX_CELLS = 2**33
MAX_PAGE_SIZE = 2**16

_WORDING: dict[Scores, str] = {
    "spread": "well-separated scores",
    "signed": "{above} positive scores, the rest negative",
    "noise": "bell-shaped scores",
    "close": "{band} scores one ulp apart from 1.0 up, {above} above them",
    "close-negative": "{band} scores one ulp apart from -1.0 down, {above} above them",
    "plateau": "{band} scores of 1.0, {above} above them",
    "zeros": "{band} zeros, {above} above them",
    "both-zeros": "{band} zeros of either sign, {above} above them",
    "huge": "all scores above 65504",
    "tiny": "all scores positive and below 2^-40",
    "sunken": "{above} positive scores, the rest below -65504",
    "lowest": "{above} positive scores, the rest the lowest finite value",
    "minus-inf": "{above} positive scores, the rest -inf",
    "plus-inf": "{band} scores of +inf, the rest well separated",
    "nan": "{above} positive scores, the rest NaN",
    "masked": "{above} positive scores, {band} negative ones, the rest -inf",
}


@dataclass(frozen=True)
class Row:
    """In rank order a row is `above` clear winners, a `band` of special scores, then the rest."""

    length: int
    scores: Scores = "spread"
    above: int = 0
    band: int = 0
    place: Place = "scattered"
    """Where the highest ranks lie."""
    start: int = 0
    exponent: int = 0
    """Well-separated or signed scores are times 2 to this power."""

    def __post_init__(self) -> None:
        require(abs(self.exponent) <= 90, "exponent must be -90 to 90")
        is_scalable = self.scores in ("spread", "signed")
        require(is_scalable or not self.exponent, "only spread and signed scores take an exponent")
        require(-(2**31) <= self.length < 2**31, "length must fit in 32 bits")
        for name in ("above", "band", "start"):
            require(0 <= getattr(self, name) <= MAX_WIDTH, f"{name} must be 0 to {MAX_WIDTH}")

    def describe(self) -> str:
        text = f"length {self.length}" + (f" from column {self.start}" if self.start else "")
        if self.length <= 0:
            return text
        text += ", " + _WORDING[self.scores].format(above=self.above, band=self.band)
        text += f", times 2^{self.exponent}" * bool(self.exponent)
        return text if self.place == "scattered" else f"{text}, winners placed {self.place}"


Step = tuple[Row, ...]


@dataclass(frozen=True)
class TopkCase(KernelCase):
    k: int
    width: int
    stride: int
    max_seq_len: int
    steps: tuple[tuple[Row, ...], ...]
    """One call each, through the same buffers."""
    dtype: Dtype = "float32"
    junk: Junk = "large"
    """What lies outside each row's window."""
    windows: bool = False
    """Whether `row_starts` is given."""
    page_size: int = 0
    """0 for no page table."""
    seed: int = 0
    batch: int = 0
    """The rows, if they are more than a step lists. Row i then takes its `i % len(step)`."""
    next_n: int = 0
    """0 for 1-D lengths. Otherwise they are [rows / next_n, next_n]."""
    litter: Litter = "zeros"
    """What the workspace holds, for a target that takes one."""

    def __post_init__(self) -> None:
        require(1 <= self.k <= MAX_K, f"k must be 1 to {MAX_K}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        listed = len(self.steps[0])
        require(listed <= MAX_RECIPES, f"a step must list 0 to {MAX_RECIPES} rows")
        require({len(step) for step in self.steps} == {listed}, "steps must have equal rows")
        fits = not self.batch or 0 < listed <= self.batch <= MAX_ROWS
        require(fits, f"batch must be from the rows that a step lists to {MAX_ROWS}")
        require(self.next_n >= 0 and self.rows % (self.next_n or 1) == 0, "next_n must divide rows")
        require(1 <= self.width <= MAX_WIDTH, f"width must be 1 to {MAX_WIDTH}")
        require(self.width <= self.stride, "stride must be at least the width")
        require(self.rows * self.stride <= MAX_CELLS, f"rows x stride must be at most {MAX_CELLS}")
        require(0 <= self.max_seq_len < 2**31, "max_seq_len must be 0 to 2^31 - 1")
        require(0 <= self.page_size <= MAX_PAGE_SIZE, f"page_size must be 0 to {MAX_PAGE_SIZE}")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        for row in self.distinct_rows():
            require(self.windows or not row.start, "a row has a start, but windows is false")
            require(row.start + self.count(row) <= self.width, "a row ends past the width")

    @property
    def rows(self) -> int:
        return self.batch or len(self.steps[0])

    @property
    def requests(self) -> int:
        return self.rows // self.next_n

    def rows_of(self, step: int) -> list[Row]:
        return list(itertools.islice(itertools.cycle(self.steps[step]), self.rows))

    @property
    def pages(self) -> int:
        return units_for(self.width, self.page_size)

    def distinct_rows(self) -> set[Row]:
        return {row for step in self.steps for row in step}

    def count(self, row: Row) -> int:
        """How many scores the row selects from: the contract's clamp."""
        return max(0, min(row.length, self.stride, self.max_seq_len))

    def picture(self) -> Picture:
        lengths = [[row.length for row in step] for step in self.steps]
        return by_step("The batch", "row", "length", lengths)

    def describe(self) -> str:
        head = f"{self.rows} row{'s' * (self.rows != 1)}, k {self.k}, {self.dtype}"
        head += f", width {self.width}, stride {self.stride}, max_seq_len {self.max_seq_len}"
        head += f", page size {self.page_size}" if self.page_size else ""
        head += f", {self.junk} outside the rows" if self.junk != "large" else ""
        head += f", lengths in groups of {self.next_n}" if self.next_n else ""
        head += f", a workspace of {self.litter}" if self.litter != "zeros" else ""
        head += f", repeating every {len(self.steps[0])}" if self.batch else ""
        lines = [head]
        for number, step in enumerate(self.steps, 1):
            prefix = f"step {number}, " if len(self.steps) > 1 else ""
            for row in dict.fromkeys(step):
                numbers = [index for index, other in enumerate(step) if other == row]
                lines.append(f"{prefix}{_name_rows(numbers)}: {row.describe()}")
        return "\n".join(lines)


def _name_rows(numbers: list[int], most: int = 6) -> str:
    runs = []
    for _, pairs in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    listed = ", ".join(runs[:most]) + (", ..." if len(runs) > most else "")
    return f"row{'s' * (len(numbers) > 1)} {listed}"
