"""The oracle as a script states it."""

from __future__ import annotations

from torch import Tensor

from pytest_dsv4.contracts.gather.oracle import judge
from pytest_dsv4.contracts.oracles import Call


def known(call: Call) -> dict[str, object]:
    result = judge(call._replace(outputs={"out": call.inputs["out"]}))
    return {"live": result.live, "due": result.due[result.live]}


def assert_right(out: Tensor, live: Tensor, due: Tensor) -> None:
    # `live` marks the rows that take a token, and `due` is those tokens' records, decoded.
    right = (out[live] == due) | due.isnan() & ~out[live].isfinite()
    assert right.all(), f"these rows are wrong: {live.nonzero()[~right.all(1)][:8].tolist()}"
