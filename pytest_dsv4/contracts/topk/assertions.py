"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.topk.oracle import judge


def known(call: Call) -> dict[str, object]:
    counts = judge(call._replace(outputs=call.inputs)).counts
    return {"counts": counts}


def assert_right(
    scores: Tensor,
    counts: Tensor,
    out: Tensor,
    k: int,
    row_starts: Tensor | None,
    page_table: Tensor | None,
    page_size: int,
    ties: str | None,
) -> None:
    for row, count in enumerate(counts.tolist()):
        window, indices = scores[row, :count], torch.arange(count, device=out.device)
        if row_starts is not None:
            window = scores[row, row_starts[row] + indices]
        if page_table is not None:
            pages = indices // page_size
            indices = indices + (page_table[row, pages] - pages) * page_size
        taken = torch.isin(indices, out[row])
        assert taken.sum() == (out[row] != -1).sum(), "an index is out of range, or taken twice"
        if not window.isnan().any():
            best = window.topk(min(k, count)).values
            assert (out[row, : len(best)] != -1).all(), "a slot that is due an index holds -1"
            assert window[taken].sort(descending=True).values.equal(best), "not the top k"
        if ties is not None:
            tied = taken[window == best[-1]].tolist() if count else []
            assert tied == sorted(tied, reverse=ties == "lowest"), "the wrong ties were taken"
