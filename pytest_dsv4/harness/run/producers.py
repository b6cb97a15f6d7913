"""Slow producers on a GPU, which expose a kernel that starts too soon."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from pytest_dsv4.harness.run import accelerator
from pytest_dsv4.harness.run.bits import as_integers
from pytest_dsv4.harness.run.guards import Guarded

WORDS = 2**24  # more than an H100's L2 holds

_RELEASE_NANOSECONDS = tl.constexpr(100_000)
_DELAY_NANOSECONDS = 3_000_000  # far longer than a launch takes to reach the GPU
_NANOSECONDS_A_PASS = 40_000  # over `words`, at 3 TB/s
_BLOCK = tl.constexpr(4096)
_PROGRAMS = 16  # all must be resident before the dependent starts, and leave room for it


@triton.jit
def spin(NANOSECONDS: tl.constexpr) -> None:
    """Not `torch.cuda._sleep`: that counts one SM's cycles, and a preempted kernel changes SM."""
    began = tl.extra.cuda.globaltimer()
    now = began
    while now - began < NANOSECONDS:
        now = tl.extra.cuda.globaltimer()


def delay_stream(device: torch.device, nanoseconds: int = _DELAY_NANOSECONDS) -> None:
    """Keep the current stream busy, so that work sent to any other runs ahead of it."""
    if accelerator.nvidia_architecture(device):
        spin[(1,)](nanoseconds)
    else:  # with no timer to read, by work that takes about as long
        stir(device, nanoseconds // _NANOSECONDS_A_PASS)


def stir(device: torch.device, passes: int) -> None:
    for _ in range(passes):
        words(device).add_(1)


@functools.cache
def words(device: torch.device) -> torch.Tensor:
    return torch.zeros(WORDS, dtype=torch.int32, device=device)


@triton.jit
def _copy(source: tl.tensor, destination: tl.tensor, size: tl.tensor) -> None:
    for tile in range(tl.program_id(0) * _BLOCK, size, tl.num_programs(0) * _BLOCK):
        index = tile + tl.arange(0, _BLOCK)
        tl.store(destination + index, tl.load(source + index, index < size), index < size)


@triton.jit(do_not_specialize=["size", "other_size"])
def _release_spin_write(
    source: tl.tensor,
    destination: tl.tensor,
    size: tl.tensor,
    other_source: tl.tensor,
    other_destination: tl.tensor,
    other_size: tl.tensor,
) -> None:
    tl.extra.cuda.gdc_launch_dependents()
    spin(_RELEASE_NANOSECONDS)
    _copy(source, destination, size)
    _copy(other_source, other_destination, other_size)


def publish_late(buffers: Sequence[Guarded]) -> None:
    """Publish one or two buffers from a kernel that releases its dependents, spins, then writes.

    Behind an ordinary producer a missing PDL wait does no harm: its dependent starts as it ends.
    """
    accelerator.require_nvidia(buffers[0].tensor.device, "PDL", 90)
    arguments: list[object] = []
    for buffer in buffers:
        source, destination = (as_integers(whole).view(torch.int16) for whole in buffer.wholes)
        arguments += [source, destination, len(source)]
    if len(buffers) == 1:
        arguments += [*arguments[:2], 0]
    _release_spin_write[(_PROGRAMS,)](*arguments)
