"""Faults in what is carried from one row, or one call, to the next."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.topk.build import control, replacing
from pytest_dsv4.controls.topk.ranking import select_highest_ties
from pytest_dsv4.reference.topk import kernels


@control("stale-ring", "long-short-long")
@replacing("turn_after_short_row", persistent=True)
@triton.jit
def stale_ring(turn: tl.tensor) -> tl.tensor:
    return turn + 1


@control("dirty-workspace", "reused-buffers")
@replacing("reset", persistent=True)
def dirty_workspace(workspace: torch.Tensor) -> None:
    """Resets the barriers, and trusts the last call to have left the histograms clear."""
    workspace[:, kernels.BARRIER.value].zero_()


@control("does-nothing", "exact-set")
def does_nothing(out: torch.Tensor) -> None:
    """Returns without an error, as a launch with an empty grid does."""


@control("recycled-result", "reused-buffers")
class RecycledResult:
    """Returns a buffer that only its first call writes, as recycled memory can seem to be right."""

    def __init__(self) -> None:
        self._result: torch.Tensor | None = None

    def __call__(
        self, scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
    ) -> None:
        if self._result is None:
            self._result = torch.empty_like(out)
            kernels.select_per_row(scores, lengths, self._result, max_seq_len)
        out.copy_(self._result)


class AlternatingTies:
    """Exact, but takes other ties on every second call, as racing atomics might."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(
        self, scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
    ) -> None:
        self._calls += 1
        select = kernels.select_per_row if self._calls % 2 else select_highest_ties
        select(scores, lengths, out, max_seq_len)


@control("ties-change", "repeatable", "unstable", repeatable=True)
class TiesChange(AlternatingTies):
    pass
