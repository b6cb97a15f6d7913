"""Faults in reading a row's length."""

from __future__ import annotations

import time

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from pytest_dsv4.controls.topk.build import control, mutant, replacing
from pytest_dsv4.reference.topk import kernels

# The GPU may be shared, so even a deadlock has to end by itself.
GIVE_UP_NANOSECONDS = tl.constexpr(20 * 10**9)


@control("unsigned-length", "negative-length")
@replacing("row_length", persistent=True)
@triton.jit
def unsigned_length(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    limit = tl.minimum(stride, bound).to(tl.uint32)
    return tl.minimum(tl.load(lengths + row).to(tl.uint32, bitcast=True), limit).to(tl.int32)


@triton.jit
def _gpu_clock() -> tl.tensor:
    return globaltimer()


def _host_clock() -> tl.tensor:
    return tl.full((), time.monotonic_ns(), tl.int64)


_clock = _host_clock if triton.knobs.runtime.interpret else _gpu_clock


@triton.jit
def _wait_for_absent_peers(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Read as unsigned, the row looks long, and its program waits for peers that have left."""
    if tl.load(lengths + row) < 0:
        began = _clock()
        now = began
        while now - began < GIVE_UP_NANOSECONDS:
            now = _clock()
    return kernels.row_length(lengths, row, stride, bound)


# On the per-row kernel: its at most 128 programs all wait at once, so the wait does not add up.
negative_length_hangs = control("negative-length-hangs", "negative-length", "hang", timeout=4)(
    mutant({"row_length": _wait_for_absent_peers})
)


@control("negative-length-wild-read", "negative-length", "crash")
@replacing("row_length")
@triton.jit
def negative_length_wild_read(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """An offset made from a negative length, far enough out to be mapped to nothing."""
    offset = (tl.load(lengths + row) < 0).to(tl.int64) << 42
    return kernels.row_length(lengths + offset, row, stride, bound)


@control("unclamped-length", "length-past-stride", "wrong", "crash")
@replacing("row_length", persistent=True)
@triton.jit
def unclamped_length(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return tl.maximum(tl.load(lengths + row), 0)


@control("ignores-max-seq-len", "length-past-bound")
@replacing("row_length")
@triton.jit
def ignores_max_seq_len(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return kernels.row_length(lengths, row, stride, stride)


@control("empty-row-takes-one", "zero-length")
@replacing("row_length")
@triton.jit
def empty_row_takes_one(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return tl.maximum(kernels.row_length(lengths, row, stride, bound), 1)


@control("reads-whole-vectors", "short-rows")
@replacing("load_keys")
@triton.jit
def reads_whole_vectors(
    first: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return kernels.load_keys(first, index, (end + 3) // 4 * 4)


@control("drops-last-tile", "boundary-lengths")
@replacing("row_length")
@triton.jit
def drops_last_tile(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Counts its tiles from the last index, and so misses a tile that holds one score."""
    length = kernels.row_length(lengths, row, stride, bound)
    return tl.where((length > 1) & (length % 512 == 1), length - 1, length)


@control("first-32-rows-only", "many-rows")
def first_32_rows_only(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    kernels.select_per_row(scores[:32], lengths[:32], out[:32], max_seq_len)
