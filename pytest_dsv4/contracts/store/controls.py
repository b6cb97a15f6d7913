"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants, stored
from pytest_dsv4.contracts.formats import FormatName
from pytest_dsv4.contracts.store import reference
from pytest_dsv4.contracts.store.reference import store
from pytest_dsv4.contracts.store.variants import in_torch
from pytest_dsv4.harness.run import accelerator

control = functools.partial(mutants.control, "store", of=store, formats=("v4", "indexer-fp8"))
_FNUZ = ("v4-fnuz", "indexer-fnuz")
_POWERS = ("v4", "v4.1-whole", "indexer-mxfp4")


# Faults in elements and scales


@control("ocp-for-fnuz", "values", formats=_FNUZ)
def ocp_for_fnuz(values: Tensor, slots: Tensor, cache: Tensor, format: FormatName) -> None:
    store(values, slots, cache, "v4" if format == "v4-fnuz" else "indexer-fp8")


@control("odd-element-in-the-low-nibble", "values", formats=("v4.1-fp4-split", "indexer-mxfp4"))
def odd_element_first(values: Tensor, slots: Tensor, cache: Tensor, format: FormatName) -> None:
    store(torch.unflatten(values, 1, (-1, 2)).flip(2).flatten(1), slots, cache, format)


@control("scale-a-step-too-large", "values", step="scale_for")
@triton.jit
def scale_a_step_too_large(largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return 2 * stored.scale_for(largest, FORMAT)


@control("packs-the-exponent-once", "values", formats="indexer-fp8-ue8m0", step="store_scales")
@triton.jit
def packs_the_exponent_once(scales: tl.tensor, factors: tl.tensor, FORMAT: tl.constexpr) -> None:
    words = scales.to(tl.pointer_type(tl.int32)) + tl.arange(0, 1)
    tl.store(words, stored.exponent_in(factors) + 127)


@control("flushes-subnormal-elements", "magnitudes", step="to_codes")
@triton.jit
def flushes_subnormal_elements(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return stored.to_codes(tl.where(tl.abs(values) < 2.0 ** (1 - KIND.bias), 0, values), KIND)


@control("scales-from-1-in-1024", "magnitudes", step="scale_for")
@triton.jit
def scales_from_1_in_1024(largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.maximum(stored.scale_for(largest, FORMAT), 2.0**-10)


@control("goes-through-fp16", "extreme-magnitudes")
def goes_through_fp16(values: Tensor, slots: Tensor, cache: Tensor, format: FormatName) -> None:
    store(values.clamp(-65280, 65280), slots, cache, format)


@control("exponent-ignores-the-mantissa", "scale-edges", formats=_POWERS, step="scale_for")
@triton.jit
def exponent_ignores_the_mantissa(largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The largest value's exponent, less the largest element's. What does not fit saturates."""
    return stored.scale_for(stored.two_to(stored.exponent_in(largest)), FORMAT)


@control("rounds-twice", "rounding", step="to_codes")
@triton.jit
def rounds_twice(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """First to six bits of mantissa, which moves a tie's neighbours onto it."""
    rounded = (values.to(tl.int32, bitcast=True) + 0x10000) & -0x20000
    return stored.to_codes(rounded.to(tl.float32, bitcast=True), KIND)


@control("scale-of-zero-wraps", "zeros", formats=_POWERS, step="store_scales")
@triton.jit
def scale_of_zero_wraps(scales: tl.tensor, factors: tl.tensor, FORMAT: tl.constexpr) -> None:
    """With no floor, the logarithm of 0 leaves the byte at 255, which is NaN."""
    floor = stored.scale_for(factors * 0, FORMAT)
    stored.store_scales(scales, tl.where(factors == floor, float("inf"), factors), FORMAT)


@control("minus-zero-in-fnuz", "tiny-negatives", formats=_FNUZ, step="to_codes")
@triton.jit
def minus_zero_in_fnuz(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return stored.to_codes(values, KIND) | tl.where(values < 0, 128, 0)


@control("ties-away-from-zero", "canonical", canonical=True, step="to_codes")
@triton.jit
def ties_away_from_zero(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return stored.to_codes(values * (1 + 2.0**-22), KIND)


# Faults in what is fused


@control("epsilon-outside-the-root", "norm", step="normalise")
@triton.jit
def epsilon_outside_the_root(row: tl.tensor, weight: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return row / (tl.sqrt(tl.sum(row * row) / row.shape[0]) + epsilon) * weight


@control("turns-halves", "rope", step="turn")
@triton.jit
def turns_halves(row: tl.tensor, angles: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Pairs channel i with i + 32, as NeoX does."""
    paired = tl.reshape(tl.permute(tl.reshape(row, (WIDTH // 64, 2, 32)), 0, 2, 1), (WIDTH,))
    turned = tl.reshape(reference.turn(paired, angles, WIDTH), (WIDTH // 64, 32, 2))
    return tl.reshape(tl.permute(turned, 0, 2, 1), (WIDTH,))


@control("positions-in-16-bits", "late-positions", formats="v4")
def positions_in_16_bits(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor, positions: Tensor
) -> None:
    store(values, slots, cache, "v4", cos_sin=cos_sin, positions=positions % 2**16)


@control("turns-by-the-last-position", "ratio", formats="v4", ratios=(1, 2, 4))
def turns_by_the_last_position(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor, positions: Tensor
) -> None:
    store(values, slots, cache, "v4", cos_sin=cos_sin, positions=positions)


@control("hadamard-not-normalised", "hadamard", step="mix")
@triton.jit
def hadamard_not_normalised(row: tl.tensor) -> tl.tensor:
    return reference.mix(row) * 128**0.5


# Faults in finding a record or a row


@control("scales-follow-each-record", "slots", "stray-write", "wrong", step="locate")
@triton.jit
def scales_follow_each_record(
    page: tl.tensor, place: tl.tensor, page_size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    values = page * stride + place * FORMAT.record_bytes
    return values, values + FORMAT.value_bytes


@control("slot-0-is-no-slot", "slots", formats="v4")
def slot_0_is_no_slot(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values, slots.where(slots > 0, -1), cache, "v4")


@control("pages-taken-as-dense", "page-stride", "stray-write", "wrong", formats="v4")
def pages_taken_as_dense(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values, slots, cache.as_strided(cache.shape, (cache[0].numel(), 584, 1)), "v4")


@control("drops-the-storage-offset", "page-stride", "stray-write", formats="v4")
def drops_the_storage_offset(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values, slots, cache.as_strided(cache.shape, cache.stride(), 0), "v4")


@control("no-slot-writes-slot-0", "no-slot", "stray-write", "wrong", formats="v4")
def no_slot_writes_slot_0(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values, slots.clamp(min=0), cache, "v4")


@control("takes-padding-to-trail", "dummy-slot", formats="v4")
def takes_padding_to_trail(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    real = torch.arange(len(slots), device=slots.device) < (slots != 0).sum()
    store(values, slots.where(real, -1), cache, "v4")


@control("page-offset-wraps", "huge-offsets", "wrong", "stray-write", step="locate")
@triton.jit
def page_offset_wraps(
    page: tl.tensor, place: tl.tensor, page_size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """It keeps 31 bits, and so stays inside the cache, where a signed offset would not."""
    values, scales = stored.locate(page, place, page_size, stride, FORMAT)
    return values % 2**31, scales % 2**31


@control("stores-1024-tokens", "prefill-tokens", formats="indexer-fp8", capturable=False)
def stores_1024_tokens(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    in_torch(values[:1024], slots[:1024], cache, "indexer-fp8")


@control("counts-the-rows-of-values", "spare-rows", "stray-write", "wrong", spare_rows=True)
def counts_rows(values: Tensor, slots: Tensor, cache: Tensor, format: FormatName) -> None:
    """Past the end of `slots` it finds what an earlier step left: here, slot 1."""
    stale = slots.new_ones(len(values) - len(slots))
    store(values, torch.cat((slots, stale)), cache, format)


@control("rows-taken-as-dense", "strides", formats="v4")
def rows_taken_as_dense(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values.as_strided(values.shape, (512, 1)), slots, cache, "v4")


@control("scales-values-in-place", "leaves-inputs", "stray-write", formats="v4")
def scales_values_in_place(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values, slots, cache, "v4")
    values.mul_(0.5)


@control("looks-at-the-largest-slot", "no-tokens", "exception", formats="v4")
def looks_at_the_largest_slot(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    store(values, slots.minimum(slots.max()), cache, "v4")


# Faults that show only from call to call, on a busy stream, or in a graph


@control("keeps-the-first-slots", "reused-buffers", "stray-write", "wrong", formats="v4")
class KeepsTheFirstSlots:
    """Converts them once, and takes them for the same while their address is."""

    def __init__(self) -> None:
        self._converted: dict[int, Tensor] = {}

    def __call__(self, values: Tensor, slots: Tensor, cache: Tensor) -> None:
        store(values, self._converted.setdefault(slots.data_ptr(), slots.clone()), cache, "v4")


@control("slots-frozen-at-capture", "graph-replay", "stray-write", "wrong", formats="v4")
class SlotsFrozenAtCapture:
    def __init__(self) -> None:
        self._planned: list[Tensor] = []

    def plan(self, slots: Tensor) -> None:
        self._planned.append(slots.clone())

    def __call__(self, values: Tensor, cache: Tensor) -> None:
        store(values, self._planned[-1], cache, "v4")


@control("stores-on-the-default-stream", "current-stream", "wrong", "stray-write", devices="cuda")
def on_the_default_stream(values: Tensor, slots: Tensor, cache: Tensor, format: FormatName) -> None:
    with torch.cuda.stream(torch.cuda.default_stream()):
        store(values, slots, cache, format)


def _with_a_spare_byte(values: Tensor, slots: Tensor, cache: Tensor, byte: Tensor) -> None:
    """Legal, since no reader looks at it."""
    store(values, slots, cache, "v4-whole")
    cache[slots // cache.shape[1], slots % cache.shape[1], -1] = byte.to(torch.uint8)


_unstable = functools.partial(control, formats="v4-whole", negative_slots=False, repeatable=True)


@_unstable("spare-byte-counts-calls", "repeatable", "unstable")
class SpareByteCountsCalls:
    def __init__(self, device: torch.device) -> None:
        self._calls = torch.zeros((), dtype=torch.int64, device=device)

    def __call__(self, values: Tensor, slots: Tensor, cache: Tensor) -> None:
        _with_a_spare_byte(values, slots, cache, self._calls.add_(1))


@_unstable("other-spare-byte-in-graphs", "replay-bits", "unstable")
def other_spare_byte_in_graphs(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    captured = slots.new_full((), accelerator.is_capturing())
    _with_a_spare_byte(values, slots, cache, captured)


@_unstable("spare-byte-follows-the-batch", "independent-rows", "unstable", independent_rows=True)
def spare_byte_follows_the_batch(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    _with_a_spare_byte(values, slots, cache, values.view(torch.int16).sum())


MEMORY_FAULTS = memory_faults.controls_of(store, "values")
