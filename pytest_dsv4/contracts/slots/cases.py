"""A slots case: shapes, a seed, and the requests of each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

Holes = Literal["none", "one", "leading", "scattered", "trailing"]
Past = Literal["none", "near", "far"]
Padding = Literal["cleared", "stale", "next-request", "far-request", "negative-request"]

MAX_TOKENS = 16384
MAX_K = 8320
MAX_ENTRIES = 2**25
MAX_WINDOW = 1024
MAX_DRAFT_BLOCK = 16
MAX_LENGTH = 2**20
MAX_RATIO = 128
MAX_PAGE_SIZE = 1024
MAX_CELLS = 2**23
MAX_SLOTS = 2**30
MAX_RECIPES = 64
MAX_STEPS = 8

_PADDING: dict[Padding, str] = {
    "cleared": "request 0 and rows of -1",
    "stale": "what an earlier step left",
    "next-request": "a request just past the table",
    "far-request": "a request 8 GiB past the table",
    "negative-request": "a request 8 GiB before the table",
}


@dataclass(frozen=True)
class Request:
    """Its tokens are the last `tokens` of `length`.

    One at position p sees `(p + 1) // compress_ratio` entries, and picks as many as fit in k.
    """

    length: int
    tokens: int = 1
    holes: Holes = "none"
    """Which of those picks are -1 instead."""
    past: Past = "none"
    """How far past the table some of them point instead."""
    window_start: int = 0
    live: bool = True
    copies: int = 1
    """So many such requests in a row, each with pages and picks of its own."""

    def describe(self) -> str:
        parts = [
            f"{self.copies} times " * (self.copies > 1) + f"length {self.length}",
            *[f"{self.tokens} tokens"] * (self.tokens > 1),
            *[f"-1 among the picks ({self.holes})"] * (self.holes != "none"),
            *[f"indices past the table ({self.past})"] * (self.past != "none"),
            *[f"no window before {self.window_start}"] * bool(self.window_start),
            *["not live"] * (not self.live),
        ]
        return ", ".join(parts)


@dataclass(frozen=True)
class SlotsCase(KernelCase):
    tokens: int
    """Those that a step's requests leave over are padding."""
    steps: tuple[tuple[Request, ...], ...]
    page_size: int
    width: int
    """Of `block_table`, in pages."""
    k: int = 0
    """0 for no indices."""
    window: int = 0
    """0 for none."""
    compress_ratio: int = 1
    draft_block: int = 0
    """If not 0, each request has so many tokens, which all see each other."""
    has_starts: bool = False
    padding: Padding = "cleared"
    shuffled: bool = False
    """Whether requests have their rows of the table in any order."""
    spare_rows: int = 0
    strided: bool = False
    first_page: int = 1
    """Both engines keep page 0 for padding."""
    pages: int = 0
    """How many the rows of `block_table` share. With 0, each cell has its own."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least, most in (
            ("tokens", 0, MAX_TOKENS),
            ("k", 0, MAX_K),
            ("window", 0, MAX_WINDOW),
            ("compress_ratio", 1, MAX_RATIO if self.k else 1),
            ("draft_block", 0, 0 if self.k else MAX_DRAFT_BLOCK),
            ("page_size", 1, MAX_PAGE_SIZE),
            ("width", 1, MAX_LENGTH),
            ("spare_rows", 0, MAX_TOKENS),
            ("first_page", 0, MAX_SLOTS),
            ("pages", self.pages and self.width, MAX_CELLS),
            ("seed", 0, 2**32 - 1),
        ):
            require(least <= getattr(self, name) <= most, f"{name} must be {least} to {most}")
        require(self.k or self.window, "there must be indices, or a window")
        require(self.window or not self.has_starts, "only a window has a start")
        entries = self.tokens * (self.k + self.window)
        require(entries <= MAX_ENTRIES, f"tokens x (k + window) must be at most {MAX_ENTRIES}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"there must be 1 to {MAX_STEPS} steps")
        for number, step in enumerate(self.steps):
            require(len(step) <= MAX_RECIPES, f"a step lists {MAX_RECIPES} requests at most")
            for request in step:
                self._check(request)
            require(self.padding_in(number) >= 0, "a step's requests have too many tokens")
        cells = self.rows * (self.width + self.window_width)
        require(cells <= MAX_CELLS, f"the tables must have at most {MAX_CELLS} cells")
        slots = (self.first_page + self.pages + cells) * self.page_size
        require(slots <= MAX_SLOTS, f"the cache must have at most {MAX_SLOTS} slots")

    def _check(self, request: Request) -> None:
        longest = min(MAX_LENGTH, self.width * self.page_size * self.compress_ratio)
        fits = 1 <= request.tokens <= request.length <= longest and request.copies >= 1
        require(fits, f"a request needs 1 <= tokens <= length <= {longest}, and 1 copy or more")
        require(self.draft_block in (0, request.tokens), "each request must be one draft block")
        latest = (request.length - request.tokens) * self.has_starts
        require(0 <= request.window_start <= latest, f"window_start must be 0 to {latest}")
        require(self.k or request.holes == request.past == "none", "a window has no picks")

    @property
    def has_both(self) -> bool:
        return bool(self.k and self.window)

    @property
    def window_width(self) -> int:
        return self.width * self.compress_ratio * self.has_both

    @property
    def rows(self) -> int:
        most = max(sum(request.copies for request in step) for step in self.steps)
        return max(1, most) + self.spare_rows

    @property
    def boundaries(self) -> int:
        return self.rows + 1

    def padding_in(self, step: int) -> int:
        return self.tokens - sum(request.tokens * request.copies for request in self.steps[step])

    def picture(self) -> Picture:
        lengths = [
            [r.length * r.live for r in step for _ in range(r.copies)] for step in self.steps
        ]
        return by_step("The batch", "request", "length", lengths)

    def describe(self) -> str:
        parts = [
            f"{self.tokens} token{'s' * (self.tokens != 1)}",
            *[f"k {self.k} at ratio {self.compress_ratio}"] * bool(self.k),
            *[f"a window of {self.window}"] * bool(self.window),
            *[f"draft blocks of {self.draft_block}"] * bool(self.draft_block),
            f"a table of {self.rows} x {self.width} pages of {self.page_size}",
            *[f"from page {self.first_page}"] * (self.first_page > 1),
            *["its rows in any order"] * self.shuffled,
            *["strided views"] * self.strided,
        ]
        lines = [", ".join(parts)]
        for number, step in enumerate(self.steps):
            prefix = f"step {number + 1}, " if self.steps[1:] else ""
            lines += [f"{prefix}request: {request.describe()}" for request in step]
            if count := self.padding_in(number):
                lines.append(f"{prefix}{count} of padding, with {_PADDING[self.padding]}")
        return "\n".join(lines)


def indices_only(
    tokens: int, k: int, longest: int, page_size: int, pages: int, seed: int = 0
) -> SlotsCase:
    """For a stage whose indices, all below `longest`, come from another.

    Each token is a live request. Its row of the table names distinct pages out of `pages`.
    """
    width = units_for(max(1, longest), page_size)
    require(pages >= width, f"a row of {longest} needs {width} pages, and the cache has {pages}")
    step = (Request(max(1, longest), copies=tokens),) if tokens else ()
    return SlotsCase(tokens, (step,), page_size, width, k, first_page=0, pages=pages, seed=seed)
