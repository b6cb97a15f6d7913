"""Faults that show only on a busy stream, or in a graph."""

from __future__ import annotations

import functools

import torch

from pytest_dsv4.controls.topk.build import control
from pytest_dsv4.controls.topk.ranking import select_highest_ties
from pytest_dsv4.reference.topk import kernels


@functools.cache
def private_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@control("other-stream", "current-stream", devices="cuda")
def other_stream(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    with torch.cuda.stream(private_stream()):
        kernels.select_per_row(scores, lengths, out, max_seq_len)


@control("default-stream", "current-stream", devices="cuda")
def default_stream(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    """A launch that leaves out its stream argument."""
    with torch.cuda.stream(torch.cuda.default_stream()):
        kernels.select_per_row(scores, lengths, out, max_seq_len)


@control("reads-lengths-on-host", "graph-replay", "exception")
def reads_lengths_on_host(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    kernels.select_per_row(scores, lengths, out, min(max_seq_len, max(0, int(lengths.max()))))


@control("bound-frozen-at-capture", "graph-replay")
class BoundFrozenAtCapture:
    """Plans a tighter bound on the host, but passes it as a scalar, which the graph keeps."""

    def plan(self, lengths: torch.Tensor, max_seq_len: int) -> None:
        self._bound = min(max_seq_len, max(0, int(lengths.max())))

    def __call__(self, scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
        kernels.select_per_row(scores, lengths, out, self._bound)


@control("plan-moves-its-buffer", "graph-replay")
class PlanMovesItsBuffer:
    """Each plan makes a new tensor, and the graph goes on reading the old one."""

    def __init__(self) -> None:
        self._plans: list[torch.Tensor] = []

    def plan(self, lengths: torch.Tensor) -> None:
        self._plans.append(lengths.clone())

    def __call__(self, scores: torch.Tensor, out: torch.Tensor, max_seq_len: int) -> None:
        kernels.select_per_row(scores, self._plans[-1], out, max_seq_len)


@control("other-kernel-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_kernel_in_graphs(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    """Has a graph-safe path, which is exact too, but takes other ties."""
    select_highest_ties(scores, lengths, out, max_seq_len)
    if not torch.cuda.is_current_stream_capturing():
        kernels.select_per_row(scores, lengths, out, max_seq_len)
