"""The oracle as a script states it."""

from __future__ import annotations

from torch import Tensor

from pytest_dsv4.contracts.attention.oracle import free_tokens, judge
from pytest_dsv4.contracts.oracles import Call


def known(call: Call) -> dict[str, object]:
    _, due, bound = judge(call._replace(outputs={"out": call.inputs["q"]})).exact
    return {"due": due, "bound": bound, "free": free_tokens(call)}


def assert_right(out: Tensor, due: Tensor, bound: Tensor, free: Tensor | None) -> None:
    if free is not None:
        out = out.masked_fill(free[:, None, None], 0)
    # `due` is the output in float64, and `bound` is what rounding to bf16 can add to it.
    error = (out[:, : due.shape[1]] - due).abs()
    assert (error <= bound).all(), f"the output is off by up to {error.max()}"
