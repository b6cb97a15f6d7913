"""A gather case: a cache, what its records hold, and the requests of each step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Contents = Literal["ordinary", "codes", "extreme", "subnormal", "nan"]

MAX_REQUESTS = 2048
MAX_LENGTH = 2**20
MAX_TABLE = 2**24
MAX_OUT = 2**30
MAX_WORKSPACE = 2**33
MAX_RECIPES = 256
MAX_STEPS = 8

_CONTENTS: dict[Contents, str] = {
    "ordinary": "ordinary values",
    "codes": "every code",
    "extreme": "scales of every size",
    "subnormal": "subnormal values and scales",
    "nan": "some NaN",
}


@dataclass(frozen=True)
class Request:
    length: int
    skipped: int = 0
    """Its first tokens, which `gather_lengths` leaves out."""

    @property
    def gathered(self) -> int:
        return self.length - self.skipped

    def pages(self, page_size: int) -> range:
        """The entries of its table that it needs."""
        end = units_for(self.length, page_size) if self.gathered else 0
        return range(self.skipped // page_size, end)

    def describe(self) -> str:
        return f"the last {self.gathered} of " * bool(self.skipped) + f"{self.length} tokens"


@dataclass(frozen=True)
class GatherCase(KernelCase):
    pool: Pool
    requests: int
    steps: tuple[tuple[Request, ...], ...]
    """One call each, through the same buffers. Request i takes recipe `i % len(step)`."""
    contents: Contents = "ordinary"
    gather_lengths: bool = False
    shared_pages: int = 0
    """How many of the first pages that it needs each request has in common with the others."""
    least_table_width: int = 1
    table_gap: int = 0
    wild_entries: bool = False
    """Whether the entries that no request needs are out of range. Otherwise they name a page."""
    offset: int = 0
    spare_rows: int = 0
    """Of `out`, after those of the longest request."""
    gap_rows: int = 0
    """Of the workspace, between one request's rows of `out` and the next's."""
    seed: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.requests <= MAX_REQUESTS, f"requests must be 0 to {MAX_REQUESTS}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        for step in self.steps:
            require(1 <= len(step) <= MAX_RECIPES, f"a step has 1 to {MAX_RECIPES} recipes")
            for request in step:
                fits = 0 <= request.skipped <= request.length <= MAX_LENGTH
                require(fits, f"a request needs 0 <= skipped <= length <= {MAX_LENGTH}")
                require(self.gather_lengths or not request.skipped, "only gather_lengths can skip")
        for name in ("shared_pages", "table_gap", "offset", "spare_rows", "gap_rows"):
            require(getattr(self, name) >= 0, f"{name} must not be negative")
        require(self.least_table_width >= 1, "least_table_width must be at least 1")
        require(self.shared_pages <= MAX_LENGTH, f"shared_pages must be at most {MAX_LENGTH}")
        require(0 <= self.seed < 2**32, "seed must be 0 to 2^32 - 1")
        for name, each, most in (
            ("block_table", self.table_width + self.table_gap, MAX_TABLE),
            ("out", self.rows * self.pool.layout.width, MAX_OUT),
            ("the workspace", self.out_stride, MAX_WORKSPACE),
        ):
            require(max(1, self.requests) * each <= most, f"{name} has at most {most} elements")

    def batch(self, step: int) -> list[Request]:
        recipes = self.steps[step]
        return [recipes[request % len(recipes)] for request in range(self.requests)]

    @cached_property
    def recipes(self) -> list[Request]:
        return [request for step in self.steps for request in step[: self.requests]]

    @property
    def table_width(self) -> int:
        longest = max((request.length for request in self.recipes), default=0)
        return max(self.least_table_width, units_for(longest, self.pool.page_size))

    @property
    def rows(self) -> int:
        most = max((request.gathered for request in self.recipes), default=0)
        return self.offset + most + self.spare_rows

    @property
    def out_stride(self) -> int:
        return max(1, self.rows + self.gap_rows) * self.pool.layout.width

    @property
    def dtype(self) -> Dtype:
        """Of `out`. bf16 holds a code times any other kind of scale."""
        return "float32" if self.pool.layout.scale == "fp32" else "bfloat16"

    def picture(self) -> Picture:
        rows = [[each.gathered for each in self.batch(step)] for step in range(len(self.steps))]
        return by_step("The batch", "request", "tokens to gather", rows)

    def describe(self) -> str:
        parts = [
            f"{self.requests} request{'s' * (self.requests != 1)}",
            f"{self.pool.describe()}, holding {_CONTENTS[self.contents]}",
            *[f"{self.shared_pages} of them shared"] * bool(self.shared_pages),
            *["gather_lengths"] * self.gather_lengths,
            *["a strided table"] * bool(self.table_gap),
            *["unneeded entries out of range"] * self.wild_entries,
            f"{self.rows} rows of out" + f" {self.gap_rows} apart" * bool(self.gap_rows),
            *[f"offset {self.offset}"] * bool(self.offset),
        ]
        lines = [", ".join(parts)]
        for number, step in enumerate(self.steps, 1):
            prefix = f"step {number}, " if self.steps[1:] else ""
            for first, request in enumerate(step[: self.requests]):
                more = f", {first + len(step)}, ..." * (first + len(step) < self.requests)
                lines.append(f"{prefix}request {first}{more}: {request.describe()}")
        return "\n".join(lines)
