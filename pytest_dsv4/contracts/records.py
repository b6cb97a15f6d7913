"""Between a cache's bytes, its records, and the values that they hold. Every step is exact.

A cache is [pages, page_size, record_bytes], in uint8. In a split format that shape only gives a
page's size. Records are [..., record_bytes], each with its scales last.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from pytest_dsv4.contracts.formats import E4M3, Format, SmallFloat
from pytest_dsv4.contracts.pools import Pool


def records_in(cache: Tensor, format: Format) -> Tensor:
    """[slots, record_bytes]."""
    pages, slots = cache.flatten(1), cache.shape[0] * cache.shape[1]
    if format.is_whole:
        return pages.reshape(slots, format.record_bytes)
    values, scales = pages.tensor_split([cache.shape[1] * format.value_bytes], 1)
    return torch.cat((values.reshape(slots, -1), scales.reshape(slots, -1)), 1)


def in_pages(records: Tensor, format: Format, page_size: int) -> Tensor:
    """The reverse of `records_in`. It arranges a mask of bytes too."""
    pages = records.reshape(-1, page_size, format.record_bytes)
    if format.is_whole:
        return pages
    parts = pages.tensor_split([format.value_bytes], 2)
    return torch.cat([part.flatten(1) for part in parts], 1).view_as(pages)


def bytes_of(slots: Tensor, pool: Pool) -> Tensor:
    """A mask of the cache's bytes that are these slots'. A negative slot has none."""
    named = torch.zeros(pool.slots + 1, 1, dtype=torch.bool, device=slots.device)
    named.index_fill_(0, (slots - pool.first_slot).where(slots >= 0, pool.slots), True)
    return in_pages(named[:-1].repeat(1, pool.layout.record_bytes), pool.layout, pool.page_size)


def codes_of(records: Tensor, format: Format) -> Tensor:
    """[..., quantised]: each element's bit pattern, in int64."""
    codes = records[..., : format.element_bytes].long()
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2) if format.is_fp4 else codes


def scales_of(records: Tensor, format: Format) -> Tensor:
    """[..., groups], in float64. Four bytes that should be equal, and are not, give NaN."""
    held = records[..., format.value_bytes :][..., : format.groups * format.bytes_a_scale]
    if format.scale == "fp32":
        return _viewed(held, torch.float32).double()
    if format.scale == "e4m3":
        return value_of(held, E4M3)
    each = torch.unflatten(held.long(), -1, (format.groups, format.bytes_a_scale))
    is_nan = (each[..., 0] == 255) | (each != each[..., :1]).any(-1)
    return power_of_two(each[..., 0] - 127).masked_fill(is_nan, math.nan)


def plain_of(records: Tensor, format: Format) -> Tensor:
    """[..., plain], in float64."""
    return _viewed(records[..., format.element_bytes : format.value_bytes], torch.bfloat16).double()


def decode(records: Tensor, format: Format) -> Tensor:
    """[..., width], in float64."""
    scales = scales_of(records, format).repeat_interleave(format.group, -1)
    values = value_of(codes_of(records, format), format.element) * scales
    return torch.cat((values, plain_of(records, format)), -1) if format.plain else values


def pack(format: Format, codes: Tensor, scales: Tensor, plain: Tensor | None = None) -> Tensor:
    """Records. The format must hold `scales` and `plain` exactly. A spare byte is 0."""
    if format.is_fp4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    if format.scale == "fp32":
        held = _viewed(scales.float(), torch.uint8)
    elif format.scale == "e4m3":
        held = code_of(scales, E4M3)
    else:
        held = (exponent_of(scales) + 127).repeat_interleave(format.bytes_a_scale, -1)
    parts = [codes, held]
    if format.plain:
        assert plain is not None
        parts = [codes, _viewed(plain.bfloat16(), torch.uint8), held, held[..., :1] * 0]
    return torch.cat([part.to(torch.uint8) for part in parts], -1)


def value_of(codes: Tensor, kind: SmallFloat) -> Tensor:
    """In float64."""
    return _values(kind, codes.device)[codes.long()]


def code_of(values: Tensor, kind: SmallFloat) -> Tensor:
    """Of the nearest value, with ties to even, in int64. It saturates."""
    size = values.double().abs().clamp(max=kind.largest)
    exponent = exponent_of(size).clamp(min=1 - kind.bias)
    steps = (size * power_of_two(kind.mantissa_bits - exponent)).round().long()
    codes = (exponent + kind.bias - 1 << kind.mantissa_bits) + steps
    return codes | (values.signbit() & ((codes > 0) | kind.has_minus_zero)).long() << kind.bits - 1


def power_of_two(exponents: Tensor) -> Tensor:
    """In float64, from its bits: `pow` is not exact on every device."""
    return (exponents.long() + 1023 << 52).view(torch.float64)


def exponent_of(values: Tensor) -> Tensor:
    """floor(log2 |value|), and -1023 for 0."""
    return (values.double().view(torch.int64) >> 52 & 2047) - 1023


@functools.cache
def _values(kind: SmallFloat, device: torch.device) -> Tensor:
    sizes, one = [], 1 << kind.mantissa_bits
    for code in range(1 << kind.bits - 1):
        exponent, mantissa = divmod(code, one)
        size = (mantissa / one + (exponent > 0)) * 2.0 ** (max(exponent, 1) - kind.bias)
        sizes.append(size if size <= kind.largest else math.nan)
    negative = [-0.0 if kind.has_minus_zero else math.nan, *(-size for size in sizes[1:])]
    return torch.tensor(sizes + negative, dtype=torch.float64, device=device)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """By way of a flat copy, since `view` refuses an odd offset or stride."""
    columns = tensor.shape[-1] * tensor.element_size() // dtype.itemsize
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(dtype).view(*tensor.shape[:-1], columns)
