"""Compares many spans of GPU memory with their twins, in one launch."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from pytest_dsv4.harness.run.doubts import Doubts

Span = tuple[int, int, int]
"""Two addresses that are equal modulo 8, and a number of bytes."""

_WORDS, _MOST_PROGRAMS = 2048, 1024


def all_equal(spans: Sequence[Span], device: torch.device) -> bool:
    table = torch.frombuffer(array("q", itertools.chain(*spans)), dtype=torch.int64)
    doubts, longest = Doubts.on(device), max(size for _, _, size in spans)
    grid = (min(1 + longest // (8 * _WORDS), _MOST_PROGRAMS), len(spans))
    _compare[grid](doubts.flag, table.to(device, non_blocking=True), _WORDS)
    return not doubts.raised()


@triton.jit
def _compare(doubt: tl.tensor, table: tl.tensor, WORDS: tl.constexpr) -> None:
    span = table + 3 * tl.program_id(1)
    one, other, size = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    edge = tl.arange(0, 16)  # the bytes at either end, which whole words may leave out
    edge = tl.where(edge < 8, edge, size - 16 + edge)
    differ = _differences(one, other, edge, (edge >= 0) & (edge < size), tl.uint8)
    head = -one & 7
    words = (size - head) >> 3
    for first in range(tl.program_id(0).to(tl.int64) * WORDS, words, tl.num_programs(0) * WORDS):
        word = first + tl.arange(0, WORDS)
        differ += _differences(one + head, other + head, word, word < words, tl.int64)
    if differ != 0:
        tl.store(doubt, 1)


@triton.jit
def _differences(
    one: tl.tensor, other: tl.tensor, at: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    ours = tl.load(one.to(tl.pointer_type(UNIT)) + at, mask, 0)
    theirs = tl.load(other.to(tl.pointer_type(UNIT)) + at, mask, 0)
    return tl.max((ours != theirs).to(tl.int32))
