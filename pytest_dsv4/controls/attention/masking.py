"""Faults in which entries count as keys."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.attention.build import control, replacing
from pytest_dsv4.reference.attention import kernels


@control("drops-one-key-in-512", "every-key")
@replacing("load_slots")
@triton.jit
def drops_one_key_in_512(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, live = kernels.load_slots(row, entry, length)
    return slots, live & (entry % 512 != 317)


@control("reads-slot-0-for-minus-1", "masked-entries")
@replacing("load_slots")
@triton.jit
def reads_slot_0_for_minus_1(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, _ = kernels.load_slots(row, entry, length)
    return tl.maximum(slots, 0), entry < length


@control("slot-0-is-no-key", "output")
@replacing("load_slots")
@triton.jit
def slot_0_is_no_key(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, _ = kernels.load_slots(row, entry, length)
    return slots, slots > 0


@control("masked-entries-score-zero", "masked-entries")
@replacing("score")
@triton.jit
def masked_entries_score_zero(
    q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Their keys are zeros, so they reach only the softmax's sum."""
    return kernels.score(q, keys, live | ~live, scale)


@control("masked-tile-gives-nan", "masked-entries")
@replacing("origin_for")
@triton.jit
def masked_tile_gives_nan(peak: tl.tensor) -> tl.tensor:
    return peak


@control("stops-at-the-first-minus-1", "masked-entries")
def stops_at_the_first_minus_1(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    return kernels.attend(q, kv, indices, scale, (indices >= 0).cumprod(1).sum(1).int())


@control("weighs-slot-0-by-zero", "unnamed-slots")
@replacing("load_keys")
@triton.jit
def weighs_slot_0_by_zero(
    cache: tl.tensor, slots: tl.tensor, live: tl.tensor, page_size: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return kernels.load_keys(cache, tl.maximum(slots, 0), live | ~live, page_size, stride)


@control("empty-row-gives-nan", "empty-rows")
@replacing("normalise")
@triton.jit
def empty_row_gives_nan(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    return weighted / total[:, None]


@control("length-rounded-up", "lengths")
@replacing("row_length")
@triton.jit
def length_rounded_up(lengths: tl.tensor, token: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.minimum((kernels.row_length(lengths, token, k) + 15) // 16 * 16, k)


@control("follows-entries-past-the-length", "wild-entries", "crash", "exception")
def follows_entries_past_the_length(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    lengths: torch.Tensor | None,
) -> torch.Tensor:
    """Gathers every entry first, and masks afterwards."""
    gathered = kv[indices.long()].flatten(0, 1)
    places = torch.arange(indices.numel(), dtype=torch.int32, device=q.device).view(indices.shape)
    return kernels.attend(q, gathered, places.where(indices >= 0, -1), scale, lengths)


@control("clamps-its-indices", "leaves-inputs", "stray-write")
def clamps_its_indices(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    out = kernels.attend(q, kv, indices, scale)
    indices.clamp_(min=0)
    return out
