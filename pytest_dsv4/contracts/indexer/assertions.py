"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.indexer.oracle import live_in, scores_due
from pytest_dsv4.contracts.oracles import Call


def known(call: Call) -> dict[str, object]:
    due, bound = scores_due(call)
    width = call.case.max_seq_len
    return {"due": due, "bound": bound, "width": width, "masked": call.case.masked or None}


def counted(call: Call, rows: slice) -> dict[str, Tensor]:
    live = live_in(call)
    kept = torch.zeros_like(live)
    kept[rows] = live[rows]
    return {"scores": kept}


def assert_right(
    scores: Tensor, lengths: Tensor, due: Tensor, bound: Tensor, width: int, masked: bool | None
) -> None:
    assert len(scores) == len(lengths)
    assert scores.shape[1] >= width
    live = torch.arange(width, device=lengths.device) < lengths[:, None]
    # `due` is each score in float64, and `bound` is what rounding can add to it.
    error = (scores[:, :width].where(live, 0)[:, : due.shape[1]] - due).abs()
    assert (error <= bound).all(), f"wrong at {(~(error <= bound)).nonzero()[0].tolist()}"
    if masked is not None:
        assert (scores[:, :width][~live] == -torch.inf).all(), "not -inf past a length"
