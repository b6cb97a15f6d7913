"""Turns rows into a case whose buffers suit the target's limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.contracts.topk.cases import MAX_RECIPES, MAX_WIDTH, Junk, Litter, Row, TopkCase
from pytest_dsv4.contracts.topk.limits import limits_of, page_sizes
from pytest_dsv4.core.clauses import Scope

_CPU_ROWS = 40
_CPU_WIDTH = 2**17
_MOST_PAGES = 2**24

Bound = Literal["width", "longest", "uncompressed"]


@dataclass(frozen=True)
class Layout:
    dtype: Dtype | None = None
    """None for the target's first."""
    min_width: int = 0
    gap: int = 0
    """Stride less width."""
    bound: Bound = "width"
    """What `max_seq_len` is. vLLM passes the context length before compression."""
    junk: Junk = "large"
    windows: bool = False
    page_size: int = 0
    seed: int = 0
    batch: int = 0
    next_n: int = 0
    litter: Litter = "zeros"


def most_rows(scope: Scope) -> int:
    return min(limits_of(scope.target).max_rows, MAX_RECIPES if scope.on_gpu else _CPU_ROWS)


def most_width(scope: Scope) -> int:
    """A multiple of every alignment, so that rounding a width up never passes it."""
    limits = limits_of(scope.target)
    ours = MAX_WIDTH if scope.on_gpu else max(_CPU_WIDTH, 2 * limits.min_width)
    granule = limits.granule("bfloat16")
    return min(limits.max_width, ours) // granule * granule


def lay_out(scope: Scope, k: int, steps: Sequence[Sequence[Row]], layout: Layout) -> TopkCase:
    """The case in which every one of these rows is in range."""
    limits = limits_of(scope.target)
    dtype = layout.dtype or min(limits.dtypes, key=("float32", "bfloat16").index)
    if not limits.long_rows:
        steps = [[replace(row, length=min(row.length, k)) for row in step] for step in steps]
    rows = {row for step in steps for row in step}
    longest = max([0, *(row.length for row in rows)])
    width = max(
        limits.min_width,
        min(layout.min_width, most_width(scope)),
        *(row.start + max(0, row.length) for row in rows),
    )
    gap = 0 if limits.contiguous else layout.gap
    stride = round_up(width + gap, limits.granule(dtype))
    if not gap:
        width = stride
    page_size = layout.page_size
    if page_size or "page_table" in limits.requires:
        sizes = page_sizes(scope.target)
        page_size = page_size or sizes[0]
        if (layout.batch or len(steps[0])) * width // page_size > _MOST_PAGES:
            page_size = max(sizes)
    bounds = {"width": width, "longest": max(1, longest), "uncompressed": 4 * width}
    return TopkCase(
        k=k,
        width=width,
        stride=stride,
        max_seq_len=bounds[layout.bound if "max_seq_len" in scope.target.inputs else "width"],
        steps=tuple(tuple(step) for step in steps),
        dtype=dtype,
        junk=layout.junk,
        windows=layout.windows or "row_starts" in limits.requires,
        page_size=page_size,
        seed=layout.seed,
        batch=layout.batch,
        next_n=layout.next_n or int("next_n" in limits.requires),
        litter=layout.litter,
    )
