"""Copies to the device that do not wait for it. On a shared GPU, each wait costs a time slice."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def send(values: Sequence[object], device: torch.device) -> torch.Tensor:
    """Whole numbers, or rows of them, in int64."""
    return torch.tensor(values, dtype=torch.int64).to(device, non_blocking=True)
