"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import mutants, records, stored
from pytest_dsv4.contracts.formats import E4M3, FORMATS, Format, FormatName
from pytest_dsv4.contracts.store import reference

variant = functools.partial(mutants.variant, "store", of=reference.store)


def _power_from(needed: Tensor) -> Tensor:
    return records.power_of_two(records.exponent_of(needed * (1 - 2.0**-40)) + 1)


def _scales_for(groups: Tensor, format: Format) -> Tensor:
    """The scale is floored, and not the largest value. fp32 is exact, and e4m3 is rounded up."""
    needed = (groups.abs().amax(2, keepdim=True) / format.element.filled_to).clamp(min=1e-4)
    if format.scale == "e4m3":
        code = records.code_of(needed, E4M3)
        return records.value_of(
            (code + (records.value_of(code, E4M3) < needed)).clamp(max=126), E4M3
        )
    return needed.float().double() if format.scale == "fp32" else _power_from(needed)


def in_torch(values: Tensor, slots: Tensor, cache: Tensor, name: FormatName) -> None:
    """With other scales than the reference's, and MXFP4 rounded first as the model rounds it."""
    format, size, live = FORMATS[name], cache.shape[1], slots >= 0
    rows, slots, kind = values[live].double().nan_to_num(), slots[live], format.element
    groups = torch.unflatten(rows[:, : format.quantised], 1, (format.groups, format.group))
    if name == "indexer-mxfp4":
        first = _power_from((groups.abs().amax(2, keepdim=True) / 6).clamp(min=2.0**-126))
        groups = records.value_of(records.code_of(groups / first, kind), kind) * first
    scales = _scales_for(groups, format)
    codes = records.code_of(groups / scales, kind).flatten(1)
    held = records.pack(format, codes, scales[..., 0], rows[:, format.quantised :])
    offsets = torch.arange(size * format.record_bytes, device=cache.device).view(1, size, -1)
    places = records.records_in(offsets, format)[slots % size]
    cache.flatten(1)[slots[:, None] // size, places] = held


@variant("a-step-at-a-time", capturable=False, clobbers="values")
def a_step_at_a_time(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    format: FormatName,
    norm_weight: Tensor | None,
    epsilon: float,
    cos_sin: Tensor | None,
    positions: Tensor,
    ratio: int,
    hadamard: bool,
) -> None:
    """As inexact as an honest writer gets: each step leaves its result in `values`, in bf16."""
    if norm_weight is not None:
        wide = values.float()
        values.copy_(wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt())
        values.mul_(norm_weight)
    if cos_sin is not None:
        angles = torch.complex(*cos_sin[positions - positions % ratio].chunk(2, 1))
        pairs = torch.complex(values[:, -64::2].float(), values[:, -63::2].float())
        values[:, -64:] = torch.view_as_real(pairs * angles).flatten(1)
    if hadamard:
        bits = torch.arange(128, device=values.device)[:, None] >> torch.arange(7).to(slots) & 1
        signs = 1 - 2 * ((bits[:, None] & bits).sum(2) % 2)
        values.copy_(values.double() @ signs.double() / 128**0.5)
    in_torch(values, slots, cache, format)


@variant(
    "ties-to-zero",
    formats=("v4", "v4.1-fp4-whole", "indexer-fnuz"),
    repeatable=True,
    independent_rows=True,
    spare_rows=True,
    step="to_codes",
)
@triton.jit
def ties_to_zero(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """It drops the sign of 0 too."""
    is_coarse = (values.to(tl.int32, bitcast=True) & 0xFFFF) == 0  # as every tie is
    codes = stored.to_codes(tl.where(is_coarse, values * (1 - 2.0**-22), values), KIND)
    return tl.where(codes == 2 ** (KIND.bits - 1), 0, codes)


@variant(
    "slot-0-is-reserved",
    formats="v4.1-split",
    page_sizes=(64, 2),
    any_page_stride=False,
    slot_zero=False,
    canonical=True,
)
def slot_0_is_reserved(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    reference.store(values.flip(0), slots.where(slots > 0, -1).flip(0), cache, "v4.1-split")
