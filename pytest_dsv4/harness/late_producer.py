"""A producer that exposes a kernel which reads before its PDL wait.

Behind an ordinary producer a missing wait does no harm, since the dependent starts only as the
producer ends. This one releases its dependents at once, spins, and then writes.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.harness.bits import as_integers
from pytest_dsv4.harness.guards import Guarded

_SPIN_NANOSECONDS = tl.constexpr(100_000)
_BLOCK = tl.constexpr(4096)
_PROGRAMS = 16  # all must be resident before the dependent starts, and leave room for it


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
    began = tl.extra.cuda.globaltimer()
    now = began
    while now - began < _SPIN_NANOSECONDS:
        now = tl.extra.cuda.globaltimer()
    _copy(source, destination, size)
    _copy(other_source, other_destination, other_size)


def publish(buffers: Sequence[Guarded]) -> None:
    """`Guarded.publish` for one or two buffers, in a single launch."""
    if torch.cuda.get_device_capability()[0] < 9:
        raise NotRun("PDL needs SM90 or newer")
    arguments: list[object] = []
    for buffer in buffers:
        source, destination = (as_integers(whole).view(torch.int16) for whole in buffer.wholes)
        arguments += [source, destination, len(source)]
    if len(buffers) == 1:
        arguments += [*arguments[:2], 0]
    _release_spin_write[(_PROGRAMS,)](*arguments)
