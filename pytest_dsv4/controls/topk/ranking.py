"""Faults in comparing scores."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.topk.build import control, mutant, replacing
from pytest_dsv4.reference.topk import kernels


@control("half-precision-keys", "exact-set")
@replacing("ordered")
@triton.jit
def half_precision_keys(values: tl.tensor) -> tl.tensor:
    return kernels.ordered(values) >> 16 << 16


@triton.jit
def _overflows(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, room: tl.constexpr
) -> tl.tensor:
    """Past its room, a coarse bin's candidates are kept in index order, not refined."""
    return (inside == need) | (shift == 0) | ((shift == 16) & (inside > room))


@control("overflow-at-2048", "close-scores")
@replacing("settled")
@triton.jit
def overflow_at_2048(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return _overflows(inside, need, shift, 2048)


@control("overflow-at-16384", "close-scores")
@replacing("settled", persistent=True)
@triton.jit
def overflow_at_16384(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return _overflows(inside, need, shift, 16384)


@control("overflow-past-32-rows", "close-scores")
@replacing("settled")
@triton.jit
def overflow_past_32_rows(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return tl.where(
        rows > 32, _overflows(inside, need, shift, 4096), kernels.settled(inside, need, shift, rows)
    )


@control("plateau-leaves-slots-empty", "plateaus")
@replacing("classify")
@triton.jit
def plateau_leaves_slots_empty(
    keys: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Keeps only 64 of a tile's equal keys."""
    wins, tied = kernels.classify(keys, live, low, high)
    return wins, tied & ((low != high) | (tl.cumsum(tied.to(tl.int32), 0) <= 64))


@control("filler-beats-scores", "extreme-scores")
@replacing("load_keys")
@triton.jit
def filler_beats_scores(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pads its last tile with the lowest fp16 value, and masks nothing."""
    values = tl.load(first + index, mask=index < end).to(tl.float32)
    return kernels.ordered(tl.where(index < end, values, -65504.0)), index >= 0


@control("minus-inf-is-padding", "infinite-scores")
@replacing("load_keys")
@triton.jit
def minus_inf_is_padding(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    keys, live = kernels.load_keys(first, index, end)
    return keys, live & (keys != -0x7F800000)


@control("plus-inf-is-lost", "infinite-scores")
@replacing("ordered")
@triton.jit
def plus_inf_is_lost(values: tl.tensor) -> tl.tensor:
    """Sends NaN to the bottom by testing the exponent alone."""
    keys = kernels.ordered(values)
    return tl.where(keys >= 0x7F800000, -0x7FFFFFFF, keys)


@control("nan-counted-not-written", "nan-scores")
@replacing("classify")
@triton.jit
def nan_counted_not_written(
    keys: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The histogram counts NaN by its bits, and the last pass compares floats."""
    return kernels.classify(keys, live & (tl.abs(keys) <= 0x7F800000), low, high)


@control("bfloat16-loses-sign", "bfloat16")
@replacing("ordered")
@triton.jit
def bfloat16_loses_sign(values: tl.tensor) -> tl.tensor:
    """Looks for the sign in bit 31 of a 16-bit word."""
    if values.dtype == tl.bfloat16:
        keys = values.to(tl.uint16, bitcast=True).to(tl.int32)
    else:
        keys = kernels.ordered(values)
    return keys


@triton.jit
def _from_the_end(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    live = index < end
    return kernels.ordered(tl.load(first + (end - 1 - index), mask=live)), live


_Backwards = mutant({"load_keys": _from_the_end})


def select_highest_ties(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    """Exact, but ties go to the highest index."""
    _Backwards(scores.device)(scores, lengths, out, max_seq_len, None, None, None)
    counts = lengths.clamp(0, min(scores.stride(0), max_seq_len))[:, None]
    out.copy_(torch.where(out < 0, out, counts - 1 - out))


@control("ties-against-claim", "tie-rule", ties="lowest")
def ties_against_claim(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    select_highest_ties(scores, lengths, out, max_seq_len)
