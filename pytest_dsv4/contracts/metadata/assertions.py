"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.metadata.oracle import judge
from pytest_dsv4.contracts.oracles import Call


def known(call: Call) -> dict[str, object]:
    produced = judge(call._replace(outputs={"context_lens": torch.empty(0)}))
    return {
        "due": torch.tensor([token.context for token in produced.tokens], dtype=torch.int64),
        "least": produced.least_context or None,
        "live": torch.tensor(produced.live_tokens(), dtype=torch.int64),
        "may_share_rows": produced.per_request_table,
    }


def assert_right(
    context_lens: Tensor,
    due: Tensor,
    least: int | None,
    block_table: Tensor | None,
    table: Tensor,
    live: Tensor,
    may_share_rows: bool,
) -> None:
    got = context_lens.flatten()
    if least is not None:
        assert len(got) == len(due), "not one length for each token"
        got = got.where(got != due.clamp(min=least), due)
    assert got.tolist() == due.tolist(), f"got {got.tolist()}, not {due.tolist()}"
    if block_table is not None:
        for token, request, blocks in live.tolist():
            assert table is not None, "no block table was returned"
            per_request = may_share_rows and len(table) == len(block_table) != len(due)
            assert per_request or len(table) == len(due), "not one row for each token"
            row = table[request if per_request else token, :blocks]
            assert row.tolist() == block_table[request, :blocks].tolist(), "wrong blocks"
