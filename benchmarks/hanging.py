"""A target for `shrinking` that never returns. It waits on the host, so it wedges no GPU."""

from __future__ import annotations

import threading

import torch

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.topk import reference


@dsv4.target("topk")
def waits_for_ever(
    scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, max_seq_len: int
) -> None:
    if len(lengths) >= 3 and (lengths < 0).any():  # so the simplest case is not the first to hang
        threading.Event().wait()
    reference.select_per_row(scores, lengths, out, max_seq_len)
