"""The reference: one Triton program for each token, in steps that a control can replace."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.stored import (
    locate,
    scale_for,
    store_codes,
    store_plain,
    store_scales,
    to_codes,
)
from pytest_dsv4.core.declaring import target

PAIRS: tl.constexpr = tl.constexpr(32)


@triton.jit
def normalise(row: tl.tensor, weight: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / row.shape[0] + epsilon) * weight


@triton.jit
def turn(row: tl.tensor, angles: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    pair = tl.arange(0, WIDTH // 2) - (WIDTH // 2 - PAIRS)
    cos, sin = tl.load(angles + pair, pair >= 0, 1), tl.load(angles + PAIRS + pair, pair >= 0, 0)
    even, odd = tl.split(tl.reshape(row, (WIDTH // 2, 2)))
    turned = tl.interleave(even * cos - odd * sin, even * sin + odd * cos)
    return tl.where(tl.arange(0, WIDTH) >= WIDTH - 2 * PAIRS, turned, row)


@triton.jit
def mix(row: tl.tensor) -> tl.tensor:
    """The Hadamard matrix of 128: seven times, neighbours' sums and then their differences."""
    for _ in tl.static_range(7):
        even, odd = tl.split(tl.reshape(row, (64, 2)))
        row = tl.reshape(tl.trans(tl.join(even + odd, even - odd)), (128,))
    return row * 128**-0.5


@triton.jit(do_not_specialize=["page_size", "page_stride", "ratio", "norms", "turns", "mixes"])
def _store(
    values: tl.tensor,
    row_stride: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    page_size: tl.tensor,
    page_stride: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    ratio: tl.tensor,
    norms: tl.tensor,
    turns: tl.tensor,
    mixes: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = FORMAT.width
    KIND: tl.constexpr = FORMAT.element
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    slot = tl.load(slots + token)
    if slot >= 0:
        row = tl.load(values + token * row_stride + column).to(tl.float32)
        if norms != 0:
            row = normalise(row, tl.load(weight + column).to(tl.float32), epsilon)
        if turns != 0:
            first = tl.load(positions + token) // ratio * ratio
            row = turn(row, cos_sin + first * 2 * PAIRS, WIDTH)
        if WIDTH == 128:
            if mixes != 0:
                row = mix(row)
        at, scales_at = locate(slot // page_size, slot % page_size, page_size, page_stride, FORMAT)
        groups = tl.reshape(row, (WIDTH // FORMAT.group, FORMAT.group))
        scales = scale_for(tl.max(tl.abs(groups), 1), FORMAT)
        elements = tl.div_rn(groups, tl.broadcast_to(scales[:, None], groups.shape))
        store_codes(cache + at, tl.reshape(to_codes(elements, KIND), (WIDTH,)), FORMAT)
        store_scales(cache + scales_at, scales, FORMAT)
        store_plain(cache + at, row, FORMAT)


@target(
    "store",
    name="reference/store",
    repeatable=True,
    independent_rows=True,
    canonical=True,
    spare_rows=True,
)
def store(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    format: FormatName,
    norm_weight: Tensor | None = None,
    epsilon: float = 1e-6,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
    ratio: int = 1,
    hadamard: bool = False,
) -> None:
    """What is fused is chosen as the kernel runs, so each format compiles once."""
    if len(slots):
        _store[(len(slots),)](
            values,
            values.stride(0),
            slots,
            cache,
            cache.shape[1],
            cache.stride(0),
            values if norm_weight is None else norm_weight,
            epsilon,
            values.view(torch.float32) if cos_sin is None else cos_sin,
            slots if positions is None else positions,
            ratio,
            int(norm_weight is not None),
            int(cos_sin is not None),
            int(hadamard),
            FORMATS[format],
        )
