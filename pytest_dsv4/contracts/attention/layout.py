"""Where a case's slots lie: how many there are, in what pages, and how far into the cache."""

from __future__ import annotations

import math
from typing import TypeVar

from pytest_dsv4.contracts.attention.cases import WIDTH, AttentionCase, ExtraCache
from pytest_dsv4.contracts.attention.limits import limits_of
from pytest_dsv4.contracts.formats import FORMATS, AttentionFormat
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.core.targets import Target

OneCache = TypeVar("OneCache", AttentionCase, ExtraCache)


def page_stride(target: Target, format: AttentionFormat, page_size: int, gap: int = 0) -> int:
    """With a gap, or V4.1's records, it is padded as engines pad it, where it can be."""
    size, alignment = page_size * FORMATS[format].record_bytes, limits_of(target).page_alignment
    unit = math.lcm(alignment, FORMATS[format].stride_unit)
    return round_up(size + gap, unit if (gap or format != "v4") and unit <= 4096 else alignment)


def first_far_slot(cache: OneCache, straddling: bool, offset: int = 2**32) -> int:
    """So that the slots lie past `offset` bytes: all of them, or the later half.

    Past 2^32 bytes an offset wraps in 32 bits, be it signed or not, of bytes or of bf16.
    """
    size, stride = (cache.page_size, cache.page_stride) if cache.page_size else (1, 2 * WIDTH)
    return (units_for(offset, stride) - cache.slots // size // 2 * straddling) * size
