"""Work beside a target, which delays some of its warps or blocks and not others.

Each burst ends by itself. A kernel that needs all its blocks resident waits for it, and goes on.
"""

from __future__ import annotations

import functools

import torch

from pytest_dsv4.core.conditions import Load
from pytest_dsv4.harness.run import producers

_TRAFFIC_BYTES = 2**27  # more than any L2 holds
_PASSES = 4
_HOLD_NANOSECONDS = 300_000
_HEAD_START_NANOSECONDS = 10_000


def start_burst(load: Load) -> None:
    """It is under way when the next kernel of the current stream starts."""
    ours, other = torch.cuda.current_stream(), _other_stream()
    ours.wait_stream(other)
    other.wait_stream(ours)
    with torch.cuda.stream(other):
        if load == "traffic":
            for _ in range(_PASSES):
                _traffic().add_(1)
        else:
            sms = torch.cuda.get_device_properties(ours.device).multi_processor_count
            producers.spin[(sms // 2,)](_HOLD_NANOSECONDS, num_warps=32)
    producers.delay_stream(_HEAD_START_NANOSECONDS)


@functools.cache
def _other_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@functools.cache
def _traffic() -> torch.Tensor:
    return torch.zeros(_TRAFFIC_BYTES // 4, dtype=torch.int32, device="cuda")
