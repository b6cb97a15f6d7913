"""The oracle as a script states it."""

from __future__ import annotations

from torch import Tensor

from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.slots.oracle import due_slots


def known(call: Call) -> dict[str, object]:
    return {"due": due_slots(call)}


def assert_right(slots: Tensor, counts: Tensor, due: Tensor) -> None:
    assert slots.dim() == 2, "not one row for each token"
    # `due` holds each token's slots, with -1 for none. Their order is free.
    for row, count, right in zip(slots.tolist(), counts.tolist(), due.tolist(), strict=True):
        assert 0 <= count <= len(row), f"a count of {count}, in a row of {len(row)}"
        seen, wanted = (sorted(s for s in listed if s != -1) for listed in (row[:count], right))
        assert seen == wanted, (
            f"missing: {set(wanted) - set(seen)}; extra: {set(seen) - set(wanted)}"
        )
