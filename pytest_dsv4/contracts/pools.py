"""A paged cache as a case holds it, what a target may declare of one, and how one is drawn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pytest_dsv4.contracts.drawing import Drawing
from pytest_dsv4.contracts.formats import FORMATS, Format, FormatName
from pytest_dsv4.contracts.kernel import Buffer, KernelKeywords
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

MAX_PAGE_SIZE = 1024
MAX_POOL_BYTES = 2**28
MAX_OFFSET = 2**33
SHARED_POOL = 1_077_120
"""The stride of a page that lies among those of every other layer, in one allocation."""
JUNK = 0x7E
"""As every byte of a record, it decodes to large finite values in each format."""

Role = TypeVar("Role", bound=Buffer)


@dataclass(frozen=True)
class Pool:
    format: FormatName
    page_size: int
    pages: int
    page_stride: int
    """In bytes. What lies between two pages belongs to other layers."""
    first_page: int = 0
    """The pages before this one hold nothing. They only push the others far into the cache."""

    def __post_init__(self) -> None:
        require(1 <= self.page_size <= MAX_PAGE_SIZE, f"page_size must be 1 to {MAX_PAGE_SIZE}")
        fits = self.page_bytes <= self.page_stride and self.page_stride % 4 == 0
        require(fits, "page_stride must hold a page, and be a multiple of 4")
        size = self.pages * self.page_stride
        require(0 < size <= MAX_POOL_BYTES, f"the pages must take 1 to {MAX_POOL_BYTES} bytes")
        offset = self.first_page * self.page_stride
        require(0 <= offset <= MAX_OFFSET, f"first_page must lie 0 to {MAX_OFFSET} bytes in")

    @property
    def layout(self) -> Format:
        return FORMATS[self.format]

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.layout.record_bytes

    @property
    def slots(self) -> int:
        return self.pages * self.page_size

    @property
    def first_slot(self) -> int:
        return self.first_page * self.page_size

    def describe(self) -> str:
        first = f", from page {self.first_page}" * bool(self.first_page)
        pages = f"{self.pages} {self.format} page{'s' * (self.pages != 1)} of {self.page_size}"
        return f"{pages} with stride {self.page_stride}{first}"


def cache(role: type[Role], of: Callable[[Any], Pool | None], **more: Any) -> Role:
    """The buffer [pages, page_size, record_bytes]. A case with no pool gives None."""

    def pool(case: Any) -> Pool:
        found = of(case)
        assert found
        return found

    return role(
        lambda case: "{0.pages} {0.page_size} {0.layout.record_bytes}".format(pool(case)),
        "uint8",
        JUNK,
        strides=lambda case: (pool(case).page_stride, 0),
        when=of,
        rows_before=lambda case: pool(case).first_page,
        **more,
    )


@dataclass(frozen=True)
class PagedKeywords(KernelKeywords):
    # Limits.
    formats: tuple[FormatName, ...] | None = None
    page_sizes: tuple[int, ...] = (64, 256, 2, 32, 128)
    page_alignment: int = 16
    padded_pages: bool = True
    huge_caches: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.formats != (), "formats must not be empty")
        require_each("value of page_sizes", self.page_sizes, 1, MAX_PAGE_SIZE)
        aligned = self.page_alignment in range(4, 2049, 4)
        require(aligned, "page_alignment must be a multiple of 4, up to 2048")


@dataclass(frozen=True)
class WriterKeywords(PagedKeywords):
    # Limits.
    any_page_stride: bool = True
    slot_zero: bool = True


def least_stride(pool: Pool, target: Target) -> int:
    """The one stride of a writer that takes no other."""
    limits = PagedKeywords.of(target)
    padded = round_up(round_up(pool.page_bytes, pool.layout.stride_unit), limits.page_alignment)
    return padded if limits.padded_pages else pool.page_bytes


def formats_of(target: Target, offered: Sequence[FormatName]) -> list[FormatName]:
    """Untold, a target takes all that its contract offers if it names `format`, or the first."""
    taken = PagedKeywords.of(target).formats or offered[: None if "format" in target.inputs else 1]
    return [name for name in offered if name in taken]


def pool_for(target: Target, format: FormatName, page_size: int, slots: int, gap: int = 0) -> Pool:
    """Of at least `slots`. With a gap, its stride is padded as engines pad it, where it can be."""
    limits, layout = PagedKeywords.of(target), FORMATS[format]
    stride, unit = (
        page_size * layout.record_bytes,
        math.lcm(limits.page_alignment, layout.stride_unit),
    )
    if limits.padded_pages:
        stride = round_up(stride + gap, unit if gap and unit <= 4096 else limits.page_alignment)
    return Pool(format, page_size, max(1, units_for(slots, page_size)), stride)


def dense_pool(target: Target, format: FormatName, page_size: int, slots: int) -> Pool:
    """With the stride that every writer takes."""
    pool = pool_for(target, format, page_size, slots)
    return replace(pool, page_stride=least_stride(pool, target))


def draw_pool(
    drawing: Drawing,
    target: Target,
    formats: Sequence[FormatName],
    slots: Callable[[int], int],
    gaps: Sequence[int] = (0, 1),
) -> Pool:
    """`formats` are those that the target takes. `slots` gives their number for a page size."""
    format, size = drawing.pick(*formats), drawing.pick(*PagedKeywords.of(target).page_sizes)
    return pool_for(target, format, size, slots(size), drawing.pick(*gaps))


def far_away(pool: Pool, target: Target, offset: int, straddling: bool = False) -> Pool:
    """With its pages past `offset` bytes, or their later half, and among other layers' if few.

    A signed offset wraps past 2^31, and an unsigned one past 2^32.
    """
    limits, stride = PagedKeywords.of(target), pool.page_stride
    if limits.padded_pages and pool.pages <= 16:
        stride = max(stride, round_up(SHARED_POOL, limits.page_alignment))
    first = units_for(offset, stride) - pool.pages // 2 * straddling
    return replace(pool, page_stride=stride, first_page=first)


def pool_refusal(pool: Pool, target: Target, offered: Sequence[FormatName]) -> str | None:
    limits = PagedKeywords.widest(target)
    is_padded = pool.page_stride != pool.page_bytes
    odd = pool.page_stride % limits.page_alignment if limits.padded_pages else is_padded
    if isinstance(limits, WriterKeywords) and not limits.any_page_stride:
        odd = pool.page_stride != least_stride(pool, target)
    return first_breach(
        {
            f"the format {pool.format}": pool.format not in formats_of(target, offered),
            f"page size {pool.page_size}": pool.page_size not in limits.page_sizes,
            f"page stride {pool.page_stride}": odd,
            "a huge cache": pool.first_page and not limits.huge_caches,
        }
    )
