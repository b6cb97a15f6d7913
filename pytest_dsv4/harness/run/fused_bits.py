"""`bits.mix` in one launch, for a GPU."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

_CELLS = 1024


def mix(values: torch.Tensor, addend: int) -> torch.Tensor:
    values = values.contiguous()
    mixed, count = torch.empty_like(values), values.numel()
    if count:
        _mix[(triton.cdiv(count, _CELLS),)](values, mixed, addend, count, _CELLS)
    return mixed


@triton.jit(do_not_specialize=("addend", "count"))
def _mix(
    values: tl.tensor, mixed: tl.tensor, addend: tl.int64, count: tl.int64, CELLS: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    words = (tl.load(values + at, at < count) + addend).to(tl.uint32)
    tl.store(mixed + at, mix32(words).to(tl.int64), at < count)


@triton.jit
def mix32(value: tl.tensor) -> tl.tensor:
    value += 0x632BE5AB
    value = (value ^ (value >> 16)) * 0x45D9F3B
    value = (value ^ (value >> 15)) * 0x2C1B3C6D
    return value ^ (value >> 16)
