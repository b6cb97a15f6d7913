"""The steps with which references read and write a record. They need no FP8 hardware.

`FORMAT` is a `formats.Format`, and a cache is a pointer to bytes. They share nothing with
`records.py`, on which the oracles rest. Triton passes a part of `FORMAT` on only once it has been
assigned to a `tl.constexpr`.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def locate(
    page: tl.tensor, place: tl.tensor, page_size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a record's values and of its scales."""
    start = page.to(tl.int64) * stride
    if FORMAT.is_whole:
        values = start + place * FORMAT.record_bytes
        scales = values + FORMAT.value_bytes
    else:
        values = start + place * FORMAT.value_bytes
        scales = start + page_size * FORMAT.value_bytes + place * FORMAT.scale_bytes
    return values, scales


@triton.jit
def two_to(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_in(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def from_codes(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """In fp32. A code for NaN gives a number."""
    wide = codes.to(tl.int32)
    ONE: tl.constexpr = 2**KIND.mantissa_bits
    SIGN: tl.constexpr = 2 ** (KIND.bits - 1)
    field = wide % SIGN // ONE
    steps = wide % ONE + tl.where(field > 0, ONE, 0)
    size = steps.to(tl.float32) * two_to(tl.maximum(field, 1) - KIND.bias - KIND.mantissa_bits)
    return tl.where(wide >= SIGN, size * -1, size)


@triton.jit
def to_codes(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Of the nearest to each fp32 value, with ties to even, in int32. It saturates."""
    size = tl.minimum(tl.abs(values), KIND.largest)
    exponent = tl.maximum(exponent_in(size), 1 - KIND.bias)
    steps = (size * two_to(KIND.mantissa_bits - exponent) + 8388608.0).to(tl.int32) - 8388608
    codes = ((exponent + KIND.bias - 1) << KIND.mantissa_bits) + steps
    negative = values.to(tl.int32, bitcast=True) < 0
    if not KIND.has_minus_zero:
        negative = negative & (codes > 0)
    return codes + tl.where(negative, 2 ** (KIND.bits - 1), 0)


@triton.jit
def load_elements(
    values: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Unscaled, in fp32, and 0 where not `live`. `values` points to each record's first."""
    KIND: tl.constexpr = FORMAT.element
    if FORMAT.is_fp4:
        codes = tl.load(values + column // 2, live, 0).to(tl.int32) >> column % 2 * 4 & 15
    else:
        codes = tl.load(values + column, live, 0)
    return from_codes(codes, KIND)


@triton.jit
def load_scales(
    scales: tl.tensor, group: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    SCALE: tl.constexpr = FORMAT.scale_kind
    if FORMAT.scale == "fp32":
        factors = tl.load(scales.to(tl.pointer_type(tl.float32)) + group, live, 0)
    else:
        held = tl.load(scales + group * FORMAT.bytes_a_scale, live, 0).to(tl.int32)
        if FORMAT.scale == "e4m3":
            factors = from_codes(held, SCALE)
        else:
            factors = tl.where(held == 0, 1 << 22, held << 23).to(tl.float32, bitcast=True)
    return factors


@triton.jit
def load_record(
    values: tl.tensor, scales: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Decoded, in fp32. The pointers, the columns and `live` broadcast together."""
    scaled = live & (column < FORMAT.quantised)
    decoded = load_elements(values, column, scaled, FORMAT)
    decoded *= load_scales(scales, column // FORMAT.group, scaled, FORMAT)
    if FORMAT.plain > 0:
        plain = (values + FORMAT.element_bytes).to(tl.pointer_type(tl.bfloat16))
        kept = tl.load(plain + (column - FORMAT.quantised), live & ~scaled, 0)
        decoded = tl.where(scaled, decoded, kept.to(tl.float32))
    return decoded


@triton.jit
def scale_for(largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """For each group's largest magnitude: the nearest e4m3, or the least power of two that fits."""
    SCALE: tl.constexpr = FORMAT.scale_kind
    TOP: tl.constexpr = FORMAT.element.filled_to
    if FORMAT.scale == "e4m3":
        needed = tl.maximum(tl.div_rn(largest, tl.full(largest.shape, TOP, tl.float32)), 2.0**-9)
        scale = from_codes(to_codes(needed, SCALE), SCALE)
    else:
        largest = tl.maximum(largest, 1e-4)
        scale = two_to(exponent_in(largest) - exponent_in(tl.full(largest.shape, TOP, tl.float32)))
        scale = tl.where(scale * TOP < largest, 2 * scale, scale)
    return scale


@triton.jit
def store_codes(values: tl.tensor, codes: tl.tensor, FORMAT: tl.constexpr) -> None:
    """One record's, [width]. Those of the plain columns are dropped."""
    if FORMAT.is_fp4:
        low, high = tl.split(tl.reshape(codes, (FORMAT.width // 2, 2)))
        tl.store(values + tl.arange(0, FORMAT.width // 2), (low | high << 4).to(tl.uint8))
    else:
        column = tl.arange(0, FORMAT.width)
        tl.store(values + column, codes.to(tl.uint8), column < FORMAT.quantised)


@triton.jit
def store_scales(scales: tl.tensor, factors: tl.tensor, FORMAT: tl.constexpr) -> None:
    """One record's, [width / group]. A spare byte is 0."""
    SCALE: tl.constexpr = FORMAT.scale_kind
    group = tl.arange(0, FORMAT.width // FORMAT.group)
    if FORMAT.scale == "fp32":
        tl.store(scales.to(tl.pointer_type(tl.float32)) + group, factors)
    else:
        if FORMAT.scale == "e4m3":
            held = to_codes(factors, SCALE)
        else:
            held = tl.where(group < FORMAT.groups, exponent_in(factors) + 127, 0)
        for byte in range(FORMAT.bytes_a_scale):
            tl.store(scales + group * FORMAT.bytes_a_scale + byte, held.to(tl.uint8))


@triton.jit
def store_plain(values: tl.tensor, row: tl.tensor, FORMAT: tl.constexpr) -> None:
    if FORMAT.plain > 0:
        column = tl.arange(0, FORMAT.width) - FORMAT.quantised
        plain = (values + FORMAT.element_bytes).to(tl.pointer_type(tl.bfloat16))
        tl.store(plain + column, row.to(tl.bfloat16), column >= 0)


@triton.jit
def store_record(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, FORMAT: tl.constexpr
) -> None:
    """Quantises one row of fp32, [width]."""
    KIND: tl.constexpr = FORMAT.element
    groups = tl.reshape(row, (FORMAT.width // FORMAT.group, FORMAT.group))
    factors = scale_for(tl.max(tl.abs(groups), 1), FORMAT)
    elements = tl.div_rn(groups, tl.broadcast_to(factors[:, None], groups.shape))
    store_codes(values, tl.reshape(to_codes(elements, KIND), (FORMAT.width,)), FORMAT)
    store_scales(scales, factors, FORMAT)
    store_plain(values, row, FORMAT)
