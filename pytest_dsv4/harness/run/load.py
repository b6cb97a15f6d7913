"""Work beside a target, which delays some of its warps, blocks or accesses and not others.

Each burst ends by itself. A kernel that needs all its blocks resident waits for it, and goes on.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl

from pytest_dsv4.core.conditions import Load
from pytest_dsv4.harness.run import producers
from pytest_dsv4.harness.run.bits import mix

_WORDS = 2**24  # more than an H100's L2 holds
_PASSES = 8
_LINES, _APART = tl.constexpr(8), tl.constexpr(4096)
_BURST_NANOSECONDS = tl.constexpr(400_000)
_HEAD_START_NANOSECONDS = 10_000


@triton.jit
def _crowd(words: tl.tensor) -> None:
    """Atomics queue at a few slices of L2, so accesses to the others overtake those to them."""
    began = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - began < _BURST_NANOSECONDS:
        tl.atomic_add(words + tl.arange(0, 128) % _LINES * _APART, 1, sem="relaxed")


def start_burst(load: Load, number: int) -> None:
    """It is under way when the next kernel of the current stream starts."""
    ours, other = torch.cuda.current_stream(), _other_stream()
    ours.wait_stream(other)
    other.wait_stream(ours)
    with torch.cuda.stream(other):
        if load == "sms":
            sms = torch.cuda.get_device_properties(ours.device).multi_processor_count
            producers.spin[(sms // 2,)](_BURST_NANOSECONDS.value, num_warps=32)
        elif number % 2:  # at other addresses each time
            _crowd[(32,)](_words()[mix(number) % (_WORDS // 2) // 32 * 32 :])
        else:
            for _ in range(_PASSES):
                _words().add_(1)
    producers.delay_stream(_HEAD_START_NANOSECONDS)


@functools.cache
def _other_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@functools.cache
def _words() -> torch.Tensor:
    return torch.zeros(_WORDS, dtype=torch.int32, device="cuda")
