"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.mutants import mutant
from pytest_dsv4.contracts.topk import reference
from pytest_dsv4.harness.run import accelerator

control = functools.partial(mutants.control, "topk", of=reference.select_per_row)
variant = functools.partial(mutants.variant, "topk", of=reference.select_per_row)


# Faults in comparing scores


@control("half-precision-keys", "exact-set", step="ordered")
@triton.jit
def half_precision_keys(values: tl.tensor) -> tl.tensor:
    return reference.ordered(values) >> 16 << 16


@triton.jit
def _overflows(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, room: tl.constexpr
) -> tl.tensor:
    """Past its room, a coarse bin's candidates are kept in index order, not refined."""
    return (inside == need) | (shift == 0) | ((shift == 16) & (inside > room))


@control("overflow-at-2048", "close-scores", step="settled")
@triton.jit
def overflow_at_2048(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return _overflows(inside, need, shift, 2048)


@control("overflow-at-16384", "close-scores", step="settled", of=reference.Persistent)
@triton.jit
def overflow_at_16384(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return _overflows(inside, need, shift, 16384)


@control("overflow-past-32-rows", "close-scores", step="settled")
@triton.jit
def overflow_past_32_rows(
    inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return tl.where(
        rows > 32,
        _overflows(inside, need, shift, 4096),
        reference.settled(inside, need, shift, rows),
    )


@control("plateau-leaves-slots-empty", "plateaus", step="classify")
@triton.jit
def plateau_leaves_slots_empty(
    keys: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Keeps only 64 of a tile's equal keys."""
    wins, tied = reference.classify(keys, live, low, high)
    return wins, tied & ((low != high) | (tl.cumsum(tied.to(tl.int32), 0) <= 64))


@control("filler-beats-scores", "extreme-scores", step="load_keys")
@triton.jit
def filler_beats_scores(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pads its last tile with the lowest fp16 value, and masks nothing."""
    values = tl.load(first + index, mask=index < end).to(tl.float32)
    return reference.ordered(tl.where(index < end, values, -65504.0)), index >= 0


@control("one-bin-above-float16", "magnitudes", step="ordered")
@triton.jit
def one_bin_above_float16(values: tl.tensor) -> tl.tensor:
    """Scores from 2^16 to 2^40 all tie."""
    is_between = (values >= 2.0**16) & (values < 2.0**40)
    return reference.ordered(tl.where(is_between, 2.0**16, values))


@control("minus-inf-is-padding", "infinite-scores", step="load_keys")
@triton.jit
def minus_inf_is_padding(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    keys, live = reference.load_keys(first, index, end)
    return keys, live & (keys != -0x7F800000)


@control("plus-inf-is-lost", "infinite-scores", step="ordered")
@triton.jit
def plus_inf_is_lost(values: tl.tensor) -> tl.tensor:
    """Sends NaN to the bottom by testing the exponent alone."""
    keys = reference.ordered(values)
    return tl.where(keys >= 0x7F800000, -0x7FFFFFFF, keys)


@control("nan-counted-not-written", "nan-scores", step="classify")
@triton.jit
def nan_counted_not_written(
    keys: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The histogram counts NaN by its bits, and the last pass compares floats."""
    return reference.classify(keys, live & (tl.abs(keys) <= 0x7F800000), low, high)


@control("bfloat16-loses-sign", "bfloat16", step="ordered")
@triton.jit
def bfloat16_loses_sign(values: tl.tensor) -> tl.tensor:
    """Looks for the sign in bit 31 of a 16-bit word."""
    if values.dtype == tl.bfloat16:
        keys = values.to(tl.uint16, bitcast=True).to(tl.int32)
    else:
        keys = reference.ordered(values)
    return keys


@triton.jit
def _from_the_end(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    live = index < end
    return reference.ordered(tl.load(first + (end - 1 - index), mask=live)), live


_select_backwards = mutant(reference.select_per_row, load_keys=_from_the_end)


def select_highest_ties(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    """Exact, but ties go to the highest index."""
    _select_backwards(scores, lengths, out, max_seq_len)
    counts = lengths.clamp(0, min(scores.stride(0), max_seq_len))[:, None]
    out.copy_(torch.where(out < 0, out, counts - 1 - out))


@control("ties-against-claim", "tie-rule", ties="lowest")
def ties_against_claim(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    select_highest_ties(scores, lengths, out, max_seq_len)


# Faults in reading a row's length


# The GPU may be shared, so even a deadlock has to end by itself.
GIVE_UP_NANOSECONDS = tl.constexpr(20 * 10**9)


@control("unsigned-length", "negative-length", step="row_length", of=reference.Persistent)
@triton.jit
def unsigned_length(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    limit = tl.minimum(stride, bound).to(tl.uint32)
    return tl.minimum(tl.load(lengths + row).to(tl.uint32, bitcast=True), limit).to(tl.int32)


@triton.jit
def _gpu_clock() -> tl.tensor:
    return tl.extra.cuda.globaltimer()


def _host_clock() -> tl.tensor:
    return tl.full((), time.monotonic_ns(), tl.int64)


_clock = _host_clock if triton.knobs.runtime.interpret else _gpu_clock
_TIMED: dict[str, Any] = {"devices": ("cpu",) if torch.version.hip else ("cpu", "cuda")}


# On the per-row kernel: its at most 128 programs all wait at once, so the wait does not add up.
@control("negative-length-hangs", "negative-length", "hang", timeout=4, step="row_length", **_TIMED)
@triton.jit
def negative_length_hangs(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Read as unsigned, the row looks long, and its program waits for peers that have left."""
    if tl.load(lengths + row) < 0:
        began = _clock()
        now = began
        while now - began < GIVE_UP_NANOSECONDS:
            now = _clock()
    return reference.row_length(lengths, row, stride, bound)


@control("negative-length-wild-read", "negative-length", "crash", step="row_length")
@triton.jit
def negative_length_wild_read(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """An offset made from a negative length, far enough out to be mapped to nothing."""
    offset = (tl.load(lengths + row) < 0).to(tl.int64) << 42
    return reference.row_length(lengths + offset, row, stride, bound)


@control(
    "unclamped-length",
    "length-past-stride",
    "wrong",
    "crash",
    step="row_length",
    of=reference.Persistent,
)
@triton.jit
def unclamped_length(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return tl.maximum(tl.load(lengths + row), 0)


@control("ignores-max-seq-len", "length-past-bound", step="row_length")
@triton.jit
def ignores_max_seq_len(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return reference.row_length(lengths, row, stride, stride)


@control("empty-row-takes-one", "zero-length", step="row_length")
@triton.jit
def empty_row_takes_one(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return tl.maximum(reference.row_length(lengths, row, stride, bound), 1)


@control("reads-whole-vectors", "short-rows", step="load_keys")
@triton.jit
def reads_whole_vectors(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return reference.load_keys(first, index, (end + 3) // 4 * 4)


@control("drops-last-tile", "boundary-lengths", step="row_length")
@triton.jit
def drops_last_tile(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Counts its tiles from the last index, and so misses a tile that holds one score."""
    length = reference.row_length(lengths, row, stride, bound)
    return tl.where((length > 1) & (length % 512 == 1), length - 1, length)


@control("first-32-rows-only", "many-rows")
def first_32_rows_only(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    reference.select_per_row(scores[:32], lengths[:32], out[:32], max_seq_len)


@control("minus-inf-crowds-a-sample", "masked-scores")
def minus_inf_crowds_a_sample(
    scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int
) -> None:
    """Keeps the first 8,192 scores above a floor, which is -inf wherever most of a row is."""
    inside = torch.arange(scores.shape[1], device=scores.device) < lengths[:, None]
    masked = (scores.isneginf() & inside).sum(1, keepdim=True) * 4 > lengths[:, None]
    late = ((scores > -torch.inf) & inside).cumsum(1) > 8192
    reference.select_per_row(
        scores.masked_fill(masked & late, -torch.inf), lengths, out, max_seq_len
    )


def in_torch(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Right on finite scores, for the sizes that are too large for Triton's interpreter."""
    column = torch.arange(scores.shape[1], device=scores.device)
    inside = scores.masked_fill(column >= lengths[:, None], -torch.inf)
    picks = inside.topk(min(out.shape[1], len(column))).indices
    out.fill_(-1)[:, : picks.shape[1]] = picks.where(picks < lengths[:, None], -1)


@control("second-launch-starts-over", "prefill-rows")
def second_launch_starts_over(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Past 12,288 rows it takes another kernel, and forgets to tell that one where to begin."""
    in_torch(scores[:12288], lengths[:12288], out[:12288])
    rest = len(out[12288:])
    in_torch(scores[:rest], lengths[:rest], out[12288:])


@control("one-length-for-each-request", "grouped-lengths")
def one_length_for_each_request(
    scores: Tensor, lengths: Tensor, out: Tensor, next_n: int | None
) -> None:
    in_torch(scores, lengths[:, -1].repeat_interleave(next_n) if next_n else lengths, out)


@control("counts-on-a-clear-workspace", "dirty-workspace")
def counts_on_a_clear_workspace(
    scores: Tensor, lengths: Tensor, out: Tensor, workspace: Tensor
) -> None:
    """Each row's cursor into `out` starts from what the workspace holds."""
    in_torch(scores, lengths, out)
    cursors = workspace.view(torch.int32)[: len(out), None]
    out.masked_fill_(torch.arange(out.shape[1], device=out.device) < cursors.abs(), -1)


# Faults in finding a row, and in naming what was picked


@control("width-as-stride", "strides")
def width_as_stride(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    dense = scores.as_strided(scores.shape, (scores.shape[1], 1))
    reference.select_per_row(dense, lengths, out, max_seq_len)


@control("assumes-aligned-rows", "strides", step="row_scores")
@triton.jit
def assumes_aligned_rows(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return reference.row_scores(scores, starts, row, stride // 4 * 4)


@control("offset-wraps", "huge-offsets", "wrong", "crash", step="row_scores")
@triton.jit
def offset_wraps(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return reference.row_scores(scores + row * stride, starts, row, 0)


@control("unsigned-offset-wraps", "unsigned-offsets", step="row_scores")
@triton.jit
def unsigned_offset_wraps(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return reference.row_scores(scores + (row.to(tl.int64) * stride & 0xFFFFFFFF), starts, row, 0)


@control("last-tile-unmasked", "bounds", "crash", step="load_keys")
@triton.jit
def last_tile_unmasked(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """It reads on to a multiple of 128 scores, and then drops those past the row."""
    return reference.load_keys(first, index, end + 127 & -128)[0], index < end


@control(
    "signals-before-its-writes",
    "under-load",
    "wrong",
    "crash",
    step="meet",
    of=reference.Persistent,
    **_TIMED,
)
@triton.jit
def signals_before_its_writes(
    space: tl.tensor, meetings: tl.tensor, members: tl.tensor
) -> tl.tensor:
    """One thread announces the program, whose other warps may still be counting.

    Members that read different sums then take different numbers of turns, so the wait has an end.
    """
    arrived, polls = tl.atomic_add(space + reference.BARRIER, 1, sem="relaxed") + 1, 0
    while (arrived < (meetings + 1) * members) & (polls < 500):
        arrived = tl.atomic_add(space + reference.BARRIER, 0, sem="acquire")
        polls += 1
    tl.debug_barrier()
    return meetings + 1


@control("ignores-row-starts", "row-starts", step="row_scores")
@triton.jit
def ignores_row_starts(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return reference.row_scores(scores, None, row, stride)


@control("absolute-indices", "row-starts")
def absolute_indices(
    scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int, row_starts: Tensor | None
) -> None:
    reference.select_per_row(scores, lengths, out, max_seq_len, row_starts)
    if row_starts is not None:
        out.copy_(torch.where(out < 0, out, out + row_starts[:, None]))


@control("ignores-page-table", "page-table", step="translate")
@triton.jit
def ignores_page_table(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    return index


@control("first-rows-page-table", "page-table", step="translate")
@triton.jit
def first_rows_page_table(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    return reference.translate(index, mask, row * 0, table, pages, page_size)


@control("16-bit-indices", "wide-rows", step="translate")
@triton.jit
def sixteen_bit_indices(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    return reference.translate(index & 0xFFFF, mask, row, table, pages, page_size)


@control("writes-one-too-far", "writes-only-out", "stray-write")
def writes_one_too_far(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    """Fills k + 1 slots of each row with -1 first. Only the last row's extra slot stays."""
    out.as_strided((out.numel() + 1,), (1,)).fill_(-1)
    reference.select_per_row(scores, lengths, out, max_seq_len)


def mask_in_place(scores: Tensor, lengths: Tensor) -> None:
    columns = torch.arange(scores.shape[1], device=scores.device)
    scores.masked_fill_(columns >= lengths[:, None], -torch.inf)


@control("masks-its-input", "writes-only-out", "stray-write")
def masks_its_input(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    mask_in_place(scores, lengths)
    reference.select_per_row(scores, lengths, out, max_seq_len)


# Faults in what is carried from one row, or one call, to the next


@control("stale-ring", "long-short-long", step="turn_after_short_row", of=reference.Persistent)
@triton.jit
def stale_ring(turn: tl.tensor) -> tl.tensor:
    return turn + 1


@control("dirty-workspace", "reused-buffers", step="reset", of=reference.Persistent)
def dirty_workspace(workspace: Tensor) -> None:
    """Resets the barriers, and trusts the last call to have left the histograms clear."""
    workspace[:, reference.BARRIER.value].zero_()


@control("does-nothing", "exact-set")
def does_nothing(out: Tensor) -> None:
    """Returns without an error, as a launch with an empty grid does."""


@control("recycled-result", "reused-buffers")
class RecycledResult:
    """Returns a buffer that only its first call writes, as recycled memory can seem to be right."""

    def __init__(self) -> None:
        self._result: Tensor | None = None

    def __call__(self, scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
        if self._result is None:
            self._result = torch.empty_like(out)
            reference.select_per_row(scores, lengths, self._result, max_seq_len)
        out.copy_(self._result)


class AlternatingTies:
    """Exact, but takes other ties on every second call, as racing atomics might."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
        self._calls += 1
        select = reference.select_per_row if self._calls % 2 else select_highest_ties
        select(scores, lengths, out, max_seq_len)


@control("ties-change", "repeatable", "unstable", repeatable=True)
class TiesChange(AlternatingTies):
    pass


# Faults that show only on a busy stream, or in a graph


@functools.cache
def private_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@control("other-stream", "current-stream", devices="cuda")
def other_stream(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    with torch.cuda.stream(private_stream()):
        reference.select_per_row(scores, lengths, out, max_seq_len)


@control("default-stream", "current-stream", devices="cuda")
def default_stream(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    """A launch that leaves out its stream argument."""
    with torch.cuda.stream(torch.cuda.default_stream()):
        reference.select_per_row(scores, lengths, out, max_seq_len)


@control("reads-lengths-on-host", "graph-replay", "exception")
def reads_lengths_on_host(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    reference.select_per_row(scores, lengths, out, min(max_seq_len, max(0, int(lengths.max()))))


@control("bound-frozen-at-capture", "graph-replay")
class BoundFrozenAtCapture:
    """Plans a tighter bound on the host, but passes it as a scalar, which the graph keeps."""

    def plan(self, lengths: Tensor, max_seq_len: int) -> None:
        self._bound = min(max_seq_len, max(0, int(lengths.max())))

    def __call__(self, scores: Tensor, lengths: Tensor, out: Tensor) -> None:
        reference.select_per_row(scores, lengths, out, self._bound)


@control("plan-moves-its-buffer", "graph-replay")
class PlanMovesItsBuffer:
    """Each plan makes a new tensor, and the graph goes on reading the old one."""

    def __init__(self) -> None:
        self._plans: list[Tensor] = []

    def plan(self, lengths: Tensor) -> None:
        self._plans.append(lengths.clone())

    def __call__(self, scores: Tensor, out: Tensor, max_seq_len: int) -> None:
        reference.select_per_row(scores, self._plans[-1], out, max_seq_len)


@control("other-kernel-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_kernel_in_graphs(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    """Has a graph-safe path, which is exact too, but takes other ties."""
    select_highest_ties(scores, lengths, out, max_seq_len)
    if not accelerator.is_capturing():
        reference.select_per_row(scores, lengths, out, max_seq_len)


@control("divides-by-no-rows", "no-rows", "exception")
def divides_by_no_rows(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    """Shares its programs out among the rows."""
    reference.select_per_row(scores, lengths, out, max_seq_len * len(out) // len(out))


@control("ties-follow-the-other-rows", "independent-rows", "unstable", independent_rows=True)
def ties_follow_the_other_rows(
    scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int
) -> None:
    """Chooses its kernel by the batch's total length."""
    highest = torch.empty_like(out)
    select_highest_ties(scores, lengths, highest, max_seq_len)
    reference.select_per_row(scores, lengths, out, max_seq_len)
    out.copy_(out.where(lengths.sum() % 2 == 0, highest))


MEMORY_FAULTS = memory_faults.controls_of(reference.per_row, "scores")
