"""Faults that show only from call to call, on a busy stream, or in a graph."""

from __future__ import annotations

import torch

from pytest_dsv4.controls.attention.build import control
from pytest_dsv4.reference.attention import kernels


def in_either_order(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float, backwards: object
) -> torch.Tensor:
    """Both are within the bound, in other bits. `backwards` may be a flag on the device."""
    flag = backwards if isinstance(backwards, torch.Tensor) else q.new_full((), bool(backwards))
    return kernels.attend(q, kv, indices.flip(1).where(flag.bool(), indices), scale)


class AlternatingOrder:
    def __init__(self) -> None:
        self._calls = 0

    def __call__(
        self, q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
    ) -> torch.Tensor:
        self._calls += 1
        return in_either_order(q, kv, indices, scale, self._calls % 2)


@control("order-of-keys-changes", "repeatable", "unstable", repeatable=True)
class OrderOfKeysChanges(AlternatingOrder):
    pass


@control("other-order-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_order_in_graphs(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    return in_either_order(q, kv, indices, scale, torch.cuda.is_current_stream_capturing())


@control("other-order-at-64-heads", "padded-bits", "unstable", same_bits_when_padded=True)
def other_order_at_64_heads(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    return in_either_order(q, kv, indices, scale, q.shape[1] == 64)


@control(
    "order-follows-the-batch",
    "independent-rows",
    "unstable",
    repeatable=True,
    independent_rows=True,
)
def order_follows_the_batch(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    """As a schedule that shares the batch's keys out among the SMs would."""
    first = (indices >= 0).sum() % 61
    entries = (torch.arange(indices.shape[1], device=q.device) + first) % indices.shape[1]
    return kernels.attend(q, kv, indices[:, entries], scale)


class OtherOrderNowAndThen:
    """Once in 300 launches, counted on the device, as a rare race might."""

    def __init__(self, device: torch.device) -> None:
        self._launches = torch.zeros((), dtype=torch.int32, device=device)

    def __call__(
        self, q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
    ) -> torch.Tensor:
        return in_either_order(q, kv, indices, scale, self._launches.add_(1) % 300 == 0)


@control("longest-row-frozen-at-capture", "graph-replay", requires="lengths")
class LongestRowFrozenAtCapture:
    def plan(self, lengths: torch.Tensor) -> None:
        self._longest = max(lengths.tolist(), default=0)

    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor,
        indices: torch.Tensor,
        scale: float,
        lengths: torch.Tensor,
    ) -> torch.Tensor:
        return kernels.attend(q, kv, indices[:, : self._longest], scale, lengths)


@control("attends-on-the-default-stream", "current-stream", devices="cuda")
def attends_on_the_default_stream(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, scale: float
) -> torch.Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return kernels.attend(q, kv, indices, scale)
