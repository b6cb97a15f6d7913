"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.attention import reference
from pytest_dsv4.harness.run import accelerator

control = functools.partial(mutants.control, "attention", of=reference.on_either_cache)
variant = functools.partial(mutants.variant, "attention", of=reference.on_either_cache)


# Faults in the scores, the softmax and the sink


@control("scores-without-rope", "output", step="score")
@triton.jit
def scores_without_rope(
    q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    scaled = tl.arange(0, reference.WIDTH)[None, :] < reference.FP8_WIDTH
    return reference.score(tl.where(scaled, q, 0).to(tl.bfloat16), keys, live, scale)


@control("four-bit-probabilities", "output", step="for_the_dot")
@triton.jit
def four_bit_probabilities(shares: tl.tensor) -> tl.tensor:
    """As e4m3 would hold them."""
    rounded = (shares.to(tl.int32, bitcast=True) + 0x80000) & -0x100000
    return rounded.to(tl.float32, bitcast=True).to(tl.bfloat16)


@control("takes-no-peak", "large-scores", step="origin_for")
@triton.jit
def takes_no_peak(peak: tl.tensor) -> tl.tensor:
    return tl.minimum(reference.origin_for(peak), 0)


@control("peak-starts-at-zero", "large-scores", step="origin_for")
@triton.jit
def peak_starts_at_zero(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 0)


@control("masks-with-minus-100", "large-scores", step="score")
@triton.jit
def masks_with_minus_100(
    q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return tl.where(live[None, :], reference.score(q, keys, live, scale), -100)


@control("output-saturates", "magnitudes", step="normalise")
@triton.jit
def output_saturates(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(reference.normalise(weighted, total), 16)


@control("sink-misses-the-peak", "sink", step="sink_share")
@triton.jit
def sink_misses_the_peak(
    sink: tl.tensor, head: tl.tensor, real: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    return reference.sink_share(sink, head, real, 0.0)


@control("sinks-of-the-first-block", "head-counts", requires="sink", step="sink_share")
@triton.jit
def sinks_of_the_first_block(
    sink: tl.tensor, head: tl.tensor, real: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    return reference.sink_share(sink, head % reference.HEADS, real, origin)


@control("padding-heads-shrink-the-rest", "padded-heads")
def padding_heads_shrink_the_rest(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Quantises the queries by their mean size over all heads, and saturates at twice that."""
    limit = 2 * q.abs().mean((1, 2), keepdim=True)
    return reference.attend(q.clamp(-limit, limit), kv, indices, scale)


@control("one-scale-for-all-heads", "nan-heads")
def one_scale_for_all_heads(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Brings the queries into range by a power of two, taken from the largest of all."""
    factor = q.abs().amax((1, 2), keepdim=True).float().log2().ceil().exp2().bfloat16()
    return reference.attend(q / factor * factor, kv, indices, scale)


# Faults in which entries count as keys


@control("drops-one-key-in-512", "every-key", step="load_slots")
@triton.jit
def drops_one_key_in_512(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, live = reference.load_slots(row, entry, length)
    return slots, live & (entry % 512 != 317)


@control("reads-slot-0-for-minus-1", "masked-entries", step="load_slots")
@triton.jit
def reads_slot_0_for_minus_1(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, _ = reference.load_slots(row, entry, length)
    return tl.maximum(slots, 0), entry < length


@control("slot-0-is-no-key", "output", step="load_slots")
@triton.jit
def slot_0_is_no_key(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, _ = reference.load_slots(row, entry, length)
    return slots, slots > 0


@control("masked-entries-score-zero", "masked-entries", step="score")
@triton.jit
def masked_entries_score_zero(
    q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Their keys are zeros, so they reach only the softmax's sum."""
    return reference.score(q, keys, live | ~live, scale)


@control("masked-tile-gives-nan", "masked-entries", step="origin_for")
@triton.jit
def masked_tile_gives_nan(peak: tl.tensor) -> tl.tensor:
    return peak


@control("stops-at-the-first-minus-1", "masked-entries")
def stops_at_the_first_minus_1(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return reference.attend(q, kv, indices, scale, (indices >= 0).cumprod(1).sum(1).int())


@control("weighs-slot-0-by-zero", "unnamed-slots", step="load_keys")
@triton.jit
def weighs_slot_0_by_zero(
    cache: tl.tensor, slots: tl.tensor, live: tl.tensor, page_size: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return reference.load_keys(cache, tl.maximum(slots, 0), live | ~live, page_size, stride)


@control("empty-row-gives-nan", "empty-rows", step="normalise")
@triton.jit
def empty_row_gives_nan(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    return weighted / total[:, None]


@control("length-rounded-up", "lengths", step="row_length")
@triton.jit
def length_rounded_up(lengths: tl.tensor, token: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.minimum((reference.row_length(lengths, token, k) + 15) // 16 * 16, k)


@control("lengths-summed-unclamped", "negative-lengths", "exception")
def lengths_summed_unclamped(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lengths: Tensor | None
) -> Tensor:
    """Plans its work as one item for each entry."""
    if lengths is not None and not accelerator.is_capturing():
        torch.repeat_interleave(lengths.cpu())
    return reference.attend(q, kv, indices, scale, lengths)


@control("follows-entries-past-the-length", "wild-entries", "crash", "exception")
def follows_entries_past_the_length(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lengths: Tensor | None
) -> Tensor:
    """Gathers every entry first, and masks afterwards."""
    gathered = kv[indices.long()].flatten(0, 1)
    places = torch.arange(indices.numel(), dtype=torch.int32, device=q.device).view(indices.shape)
    return reference.attend(q, gathered, places.where(indices >= 0, -1), scale, lengths)


@control("clamps-its-indices", "leaves-inputs", "stray-write")
def clamps_its_indices(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    out = reference.attend(q, kv, indices, scale)
    indices.clamp_(min=0)
    return out


# Faults in finding a slot, a token or a row


@control("scales-follow-each-slot", "paged-cache", step="locate")
@triton.jit
def scales_follow_each_slot(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    data = slots // page_size * page_stride + slots % page_size * 584
    return data, data + reference.DATA_BYTES


@control("scales-of-the-pages-first-slot", "paged-cache", step="locate")
@triton.jit
def scales_of_the_pages_first_slot(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    data, scales = reference.locate(slots, page_size, page_stride)
    return data, scales - slots % page_size * 8


@control("ignores-the-page-stride", "page-stride", step="locate")
@triton.jit
def ignores_the_page_stride(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return reference.locate(slots, page_size, page_size * 584)


@control("assumes-dense-queries", "strides")
def assumes_dense_queries(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return reference.attend(q.as_strided(q.shape, (q[0].numel(), 512, 1)), kv, indices, scale)


@control("attends-64-tokens", "many-tokens")
def attends_64_tokens(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    out = torch.full_like(q, 1)  # what an earlier layer left there
    out[:64] = reference.attend(q[:64], kv, indices[:64], scale)
    return out


@control("reshapes-no-tokens", "no-tokens", "exception")
def reshapes_no_tokens(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return reference.attend(q, kv, indices.reshape(len(q), -1), scale)


# Faults that show only from call to call, on a busy stream, or in a graph


def in_either_order(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, backwards: object
) -> Tensor:
    """Both are within the bound, in other bits. `backwards` may be a flag on the device."""
    flag = backwards if isinstance(backwards, Tensor) else q.new_full((), bool(backwards))
    return reference.attend(q, kv, indices.flip(1).where(flag.bool(), indices), scale)


class AlternatingOrder:
    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
        self._calls += 1
        return in_either_order(q, kv, indices, scale, self._calls % 2)


@control("order-of-keys-changes", "repeatable", "unstable", repeatable=True)
class OrderOfKeysChanges(AlternatingOrder):
    pass


@control("other-order-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_order_in_graphs(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return in_either_order(q, kv, indices, scale, accelerator.is_capturing())


@control("other-order-at-64-heads", "padded-bits", "unstable", same_bits_when_padded=True)
def other_order_at_64_heads(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return in_either_order(q, kv, indices, scale, q.shape[1] == 64)


@control(
    "order-follows-the-batch",
    "independent-rows",
    "unstable",
    repeatable=True,
    independent_rows=True,
)
def order_follows_the_batch(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """As a schedule that shares the batch's keys out among the SMs would."""
    first = (indices >= 0).sum() % 61
    entries = (torch.arange(indices.shape[1], device=q.device) + first) % indices.shape[1]
    return reference.attend(q, kv, indices[:, entries], scale)


class OtherOrderNowAndThen:
    """Once in 300 launches, counted on the device, as a rare race might."""

    def __init__(self, device: torch.device) -> None:
        self._launches = torch.zeros((), dtype=torch.int32, device=device)

    def __call__(self, q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
        return in_either_order(q, kv, indices, scale, self._launches.add_(1) % 300 == 0)


@control("longest-row-frozen-at-capture", "graph-replay", requires="lengths")
class LongestRowFrozenAtCapture:
    def plan(self, lengths: Tensor) -> None:
        self._longest = max(lengths.tolist(), default=0)

    def __call__(
        self, q: Tensor, kv: Tensor, indices: Tensor, scale: float, lengths: Tensor
    ) -> Tensor:
        return reference.attend(q, kv, indices[:, : self._longest], scale, lengths)


@control("attends-on-the-default-stream", "current-stream", devices="cuda")
def attends_on_the_default_stream(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return reference.attend(q, kv, indices, scale)


@control("keeps-the-first-cache", "reused-buffers")
class KeepsTheFirstCache:
    """Converts the cache once, and takes it for the same while its address is."""

    def __init__(self) -> None:
        self._converted: dict[int, Tensor] = {}

    def __call__(self, q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
        kv = self._converted.setdefault(kv.data_ptr(), kv.clone())
        return reference.attend(q, kv, indices, scale)


# Faults in shapes that only some models, or some degrees of parallelism, have


def in_torch(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Right, for the sizes that are too large for Triton's interpreter."""
    parts = []
    for queries, rows in zip(torch.split(q, 1024), torch.split(indices, 1024), strict=True):
        keys = kv[rows.clamp(min=0).long()].float().where(rows[:, :, None] >= 0, 0)
        scores = (queries.float() @ keys.mT * scale).where(rows[:, None] >= 0, -torch.inf)
        parts.append((scores.softmax(2).nan_to_num(nan=0) @ keys).bfloat16())
    return torch.cat(parts)


@control("heads-in-whole-eights", "few-heads")
def heads_in_whole_eights(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Its grid is `heads // 8`."""
    out, done = torch.zeros_like(q), q.shape[1] // 8 * 8
    out[:, :done] = in_torch(q, kv, indices, scale)[:, :done]
    return out


@control("long-rows-in-whole-512s", "long-rows")
def long_rows_in_whole_512s(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Past 1,024 entries it splits a row, and forgets the remainder."""
    k = indices.shape[1]
    return in_torch(q, kv, indices[:, : k if k <= 1024 else k // 512 * 512], scale)


@control("room-for-4096-keys", "long-rows")
def room_for_4096_keys(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return in_torch(q, kv, indices[:, :4096], scale)


@control("pages-of-32-taken-for-64", "page-sizes", step="locate")
@triton.jit
def pages_of_32_taken_for_64(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return reference.locate(slots, tl.where(page_size == 32, 64, page_size), page_stride)


@triton.jit
def _slots_in_32_bits(
    row: tl.tensor, entry: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots, live = reference.load_slots(row, entry, length)
    return slots.to(tl.int32), live


_wraps = functools.partial(control, step="load_slots")
slot_offset_wraps = _wraps(
    "slot-offset-wraps", "huge-offsets", "wrong", "crash", features=("lengths", "sink")
)(_slots_in_32_bits)
page_offset_wraps = _wraps(
    "page-offset-wraps", "huge-offsets", "wrong", "crash", requires="paged_kv"
)(_slots_in_32_bits)


@control("attends-256-tokens", "prefill-tokens")
def attends_256_tokens(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """A token's number is kept in a byte."""
    return in_torch(q, kv, indices[torch.arange(len(q), device=q.device) % 256], scale)


# Faults with a second cache, and in V4.1's records

_of_two = functools.partial(control, of=reference.attend)


@control("one-softmax-for-each-cache", "second-cache")
def one_softmax_for_each_cache(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    extra_paged_kv: Tensor | None,
    extra_indices: Tensor,
) -> Tensor:
    out = reference.attend(q, paged_kv, indices, scale)
    if extra_paged_kv is None:
        return out
    return (out + reference.attend(q, extra_paged_kv, extra_indices, scale)) / 2


@control("no-window-no-output", "second-cache")
def no_window_no_output(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    extra_paged_kv: Tensor | None,
    extra_indices: Tensor | None,
) -> Tensor:
    """Takes a token whose first entry is -1 for padding, whatever else it has."""
    extra = (None, None, None, extra_paged_kv, extra_indices)
    return reference.attend(q, paged_kv, indices, scale, *extra) * (indices[:, :1, None] >= 0)


@control("ignores-the-extra-lengths", "lengths", requires=("extra_paged_kv", "extra_lengths"))
def ignores_the_extra_lengths(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    extra_paged_kv: Tensor,
    extra_indices: Tensor,
    extra_lengths: Tensor,
) -> Tensor:
    extra = (None, None, extra_paged_kv, extra_indices)
    return reference.attend(q, paged_kv, indices, scale, lengths, *extra)


@_of_two("whole-records-read-as-split", "v41-records", step="locate_v41")
@triton.jit
def whole_records_read_as_split(
    slots: tl.tensor,
    page_size: tl.tensor,
    page_stride: tl.tensor,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    return reference.locate_v41(slots, page_size, page_stride, VALUES, SCALES, False)


@_of_two("nibbles-swapped", "v41-records", requires="extra_paged_kv", step="from_e2m1")
@triton.jit
def nibbles_swapped(pairs: tl.tensor, column: tl.tensor) -> tl.tensor:
    return reference.from_e2m1(pairs, column + 1)


# Faults in where the result is, and in its form


@control("returns-and-leaves-out", "out-buffer")
def returns_and_leaves_out(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, out: Tensor
) -> Tensor:
    return reference.attend(q, kv, indices, scale)


@control("assumes-a-dense-out", "out-buffer", "stray-write")
def assumes_a_dense_out(q: Tensor, kv: Tensor, indices: Tensor, scale: float, out: Tensor) -> None:
    reference.attend(q, kv, indices, scale, out=out.as_strided(q.shape, (q[0].numel(), 512, 1)))


@control("output-in-float32", "result-form")
def output_in_float32(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return reference.attend(q, kv, indices, scale).float()


@control("output-by-heads", "result-form")
def output_by_heads(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    return reference.attend(q, kv, indices, scale).transpose(0, 1).contiguous().transpose(0, 1)


@control("output-after-a-header", "result-form")
def output_after_a_header(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Carves its output from a workspace, after four bytes of its own."""
    return q.new_empty(2 + q.numel())[2:].view(q.shape).copy_(in_torch(q, kv, indices, scale))


MEMORY_FAULTS = memory_faults.controls_of(reference.dense, "q")
