"""Passes a plainly right selection in one launch, on a GPU. All else is left to the oracle."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.harness.run.doubts import Doubts

_COLUMNS, _COLUMNS_A_PROGRAM = tl.constexpr(4096), tl.constexpr(32768)
_SLOTS = tl.constexpr(1024)


def is_exact(scores: Tensor, starts: Tensor, counts: Tensor, picks: Tensor) -> bool:
    """False also where a row has NaN."""
    rows, width = scores.shape
    is_dense = scores.stride(1) == 1 and picks.is_contiguous()
    if not (rows and is_dense and picks.dtype in (torch.int32, torch.int64)):
        return False
    slot_of = torch.empty(rows, width, dtype=torch.int16, device=scores.device)
    sizes = (scores.stride(0), width, picks.shape[1])
    doubts = Doubts.on(scores.device)
    grid = (rows, units_for(width, _COLUMNS_A_PROGRAM.value))
    _screen[grid](doubts.flag, scores, starts, counts, picks, slot_of, *sizes, num_warps=8)
    return not doubts.raised()


@triton.jit(do_not_specialize=("stride", "width", "k"))
def _screen(
    doubt: tl.tensor,
    scores: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    picks: tl.tensor,
    slot_of: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
) -> None:
    """Distinct picks are right if they hold as many scores above their least as the row does.

    Each program counts those in its own columns.
    """
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS_A_PROGRAM
    count = tl.load(counts + row).to(tl.int32)
    if (first > 0) & (first >= count):
        return
    end = tl.minimum(count, first + _COLUMNS_A_PROGRAM)
    scores += row * stride + tl.load(starts + row)
    picks += row * k
    slot_of += row * width

    least, flaws = float("inf"), 0
    for slots in range(0, k, _SLOTS):
        slot, pick, inside, taken = _taken(scores, picks, slots, k, count)
        flaws += tl.sum(tl.where(slot < tl.minimum(k, count), ~inside, pick != -1).to(tl.int32))
        least = tl.minimum(least, tl.min(taken))
        tl.store(slot_of + pick, slot.to(tl.int16), inside & (pick >= first) & (pick < end))
    tl.debug_barrier()

    above = 0
    for slots in range(0, k, _SLOTS):
        slot, pick, inside, taken = _taken(scores, picks, slots, k, count)
        own = inside & (pick >= first) & (pick < end)
        last_slot = tl.load(slot_of + pick, own, 0, volatile=True)
        flaws += tl.sum((own & (last_slot != slot)).to(tl.int32))  # another slot has it too
        above -= tl.sum((own & (taken > least)).to(tl.int32))
    for columns in range(first, end, _COLUMNS):
        column = columns + tl.arange(0, _COLUMNS)
        score = tl.load(scores + column, column < end, float("-inf")).to(tl.float32)
        flaws += tl.sum((score != score).to(tl.int32))
        above += tl.sum((score > least).to(tl.int32))
    if (flaws != 0) | (above != 0):
        tl.store(doubt, 1)


@triton.jit
def _taken(
    scores: tl.tensor, picks: tl.tensor, slots: tl.tensor, k: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    slot = slots + tl.arange(0, _SLOTS)
    pick = tl.load(picks + slot, slot < k, -1)
    inside = (pick >= 0) & (pick < count)
    return slot, pick, inside, tl.load(scores + pick, inside, float("inf")).to(tl.float32)
