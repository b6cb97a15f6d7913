"""Buffers with margins, which show every write that a target was not allowed."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pytest_dsv4.core.conditions import ALLOCATORS, Side
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.run import placing
from pytest_dsv4.harness.run.bits import as_integers, first_true

MARGIN = 4096
"""Elements on either side. As a multiple of 512 bytes it keeps the allocator's alignment."""
FAR_APART = 2**30
"""From this many elements, the gaps between rows cost no memory."""


class Fence(NamedTuple):
    """An unmapped page, in place of the margins."""

    side: Side
    alignment: int
    slack: int
    """The bytes past the end that may be read."""


class Guarded:
    """A tensor for the target, and a private twin that holds what it should contain.

    Write values into `staged`, `publish` them, call the target on `tensor`, then `check`.
    The margins, and any gaps, keep `fill`.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        fill: float,
        row_stride: int | None = None,
        writable: bool = False,
        column_stride: int | None = None,
        rows_before: int = 0,
        fence: Fence | None = None,
    ) -> None:
        self.name = name
        self.scratch = False
        """Whether the target may overwrite the tensor, and its gaps too."""
        self.fill = fill
        self.writable: bool | torch.Tensor = writable
        """Whether the target may write the tensor, or a mask of the part that it may."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides[-1] = column_stride or strides[-1]
        strides[0] = row_stride or strides[0]
        self._size = max(map(operator.mul, shape, strides))
        self._layout = (shape, strides, 0 if fence else MARGIN)
        full = functools.partial(torch.full, fill_value=fill, dtype=dtype, device=device)
        before = rows_before * strides[0]
        row = max(map(operator.mul, shape[1:], strides[1:]), default=1) + 2 * MARGIN
        if fence:
            self._twin = full((self._size + -(-fence.slack // dtype.itemsize),))
            # Each row keeps the alignment that it would have in a tensor of torch's.
            alignment = max(fence.alignment, math.gcd(strides[0] * dtype.itemsize, ALLOCATORS))
            self._memory = placing.fenced(self._twin.nbytes, fence.side, alignment, device)
            self._memory = self._memory.view(dtype)
        elif self._size >= FAR_APART and row < strides[0]:  # so only each row has margins
            starts, count = range(0, self._size, strides[0]), self._size + 2 * MARGIN
            whole = placing.vast(count, dtype, device, fill, (range(s, s + row) for s in starts))
            self._memory = whole.as_strided((shape[0], row), (strides[0], 1))
            self._twin, self._size = full((shape[0] * row,)), shape[0] * row - MARGIN
            self._layout = (shape, [row, *strides[1:]], MARGIN)
        else:
            self._twin = full((self._size + 2 * MARGIN,))
            if before:
                used = range(before, before + len(self._twin))
                self._memory = placing.vast(used.stop, dtype, device, fill, [used])[before:]
            else:
                self._memory = torch.empty_like(self._twin)
        self._source = self._twin.view_as(self._memory) if self._memory.dim() > 1 else self._twin
        self.publish()
        self.staged = self._twin.as_strided(*self._layout)
        self.tensor = self._memory.as_strided(shape, strides, before + self._layout[2])
        self.given = self.tensor
        """`tensor`, after any `rows_before`. Those only push it far away, and have no twin."""
        if before:
            self.given = self.tensor.as_strided(
                (rows_before + shape[0], *shape[1:]), strides, MARGIN
            )

    @property
    def wholes(self) -> tuple[torch.Tensor, torch.Tensor]:
        """What `publish` copies from and to, margins included."""
        return self._twin, self._memory

    def publish(self) -> None:
        self._memory.copy_(self._source)

    def spoil(self) -> None:
        """Give the target only `fill` to read, until the next `publish`."""
        self._memory.fill_(self.fill)

    def check(self) -> None:
        check_all([self])

    def protected(self) -> torch.Tensor:
        """A mask over `wholes`, of what the target may not change."""
        return self._less_the_writable(torch.ones_like(self._twin, dtype=torch.bool))

    def protected_spans(self) -> list[tuple[int, int, int]] | None:
        """The same, as addresses in both of `wholes` and bytes. None if there would be many."""
        twin, memory, width = self._twin.data_ptr(), self._memory.data_ptr(), self._twin.itemsize
        if self._memory.dim() > 1 or (twin - memory) % 8:
            return None
        if not self.scratch and self.writable is False:
            return [(twin, memory, self._twin.nbytes)]
        if not self.scratch and not (self.writable is True and self.tensor.is_contiguous()):
            return None
        start = self._layout[2] * width
        end = start + (self._size if self.scratch else self.tensor.numel()) * width
        return [(twin, memory, start), (twin + end, memory + end, self._twin.nbytes - end)]

    def _strays(self) -> torch.Tensor:
        now = as_integers(self._memory).flatten()
        return self._less_the_writable(now != as_integers(self._twin))

    def _less_the_writable(self, changed: torch.Tensor) -> torch.Tensor:
        if self.scratch:
            changed[self._layout[2] :][: self._size] = False
        elif isinstance(self.writable, torch.Tensor):
            changed.as_strided(*self._layout).masked_fill_(self.writable, False)
        elif self.writable:
            changed.as_strided(*self._layout).fill_(False)
        return changed

    def _describe(self, at: int) -> str:
        return (
            f"wrote {self._memory.flatten()[at].item()!r} to {self._place(at - self._layout[2])}, "
            f"which held {self._twin[at].item()!r}"
        )

    def _place(self, offset: int) -> str:
        shape, strides, _ = self._layout
        if offset < 0:
            return f"element {-offset} before the start of {self.name}"
        if offset >= self._size:
            return f"element {offset - self._size + 1} past the end of {self.name}"
        index = [0] * len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
            index[axis] = max(0, min(offset // strides[axis], shape[axis] - 1))
            offset -= index[axis] * strides[axis]
        return f"{'the gap after ' if offset else ''}{self.name}{index}"


def check_all(buffers: Sequence[Guarded]) -> None:
    """With one wait for each device."""
    buffers = _not_plainly_untouched(buffers)
    for device in dict.fromkeys(buffer.tensor.device for buffer in buffers):
        strays = {b: b._strays() for b in buffers if b.tensor.device == device}
        found = torch.stack([mask.any() for mask in strays.values()]).tolist()
        for buffer in itertools.compress(strays, found):
            seen = buffer._describe(first_true(strays[buffer]))
            raise Violation("stray-write", seen, f"writes-{buffer.name}")


def _not_plainly_untouched(buffers: Sequence[Guarded]) -> Sequence[Guarded]:
    spans = {b: own for b in buffers if b.tensor.is_cuda and (own := b.protected_spans())}
    if spans:
        from pytest_dsv4.harness.run import screen  # late: it imports Triton

        if screen.all_equal([*itertools.chain(*spans.values())], next(iter(spans)).tensor.device):
            return [buffer for buffer in buffers if buffer not in spans]
    return buffers
