"""The oracle as a script states it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.mhc import KERNEL, bounds, oracle
from pytest_dsv4.contracts.oracles import Call


def known(call: Call) -> dict[str, object]:
    """What a case does not return is None, which takes its lines out of the script."""
    dues = [due for _, due in oracle.judge(call).dues()]
    returned = call.case.parts.results if dues else []
    known: dict[str, object] = {name: None for name in KERNEL.returns if name not in returned}
    for name in returned:
        if name == "next_comb":
            parts = zip(*(due.comb for due in dues if due.comb), strict=True)
            known.update(zip(bounds.Comb._fields, map(torch.cat, parts), strict=True))
        else:
            known[f"{name}_range"] = torch.cat([torch.stack(due.ranges[name]) for due in dues], 1)
    live = torch.cat([~due.free for due in dues]) if dues else None
    return {**known, "live": live, "column_error": bounds.COLUMN_ERROR}


def assert_right(
    live: Tensor,
    new_streams: Tensor | None,
    new_streams_range: Tensor,
    layer_input: Tensor | None,
    layer_input_range: Tensor,
    next_post: Tensor | None,
    next_post_range: Tensor,
    next_pre: Tensor | None,
    next_pre_range: Tensor,
    next_comb: Tensor | None,
    start: Tensor,
    ratio_error: Tensor,
    scaling_error: Tensor,
    column_error: float,
) -> None:
    # A range holds the least and the most that honest roundings can give. NaN tokens are not live.
    if new_streams is not None:
        assert (new_streams.clamp(*new_streams_range) == new_streams)[live].all(), "new streams"
    if next_post is not None:
        assert (next_post.clamp(*next_post_range) == next_post)[live].all(), "post mix"
    if next_pre is not None:
        assert (next_pre.clamp(*next_pre_range) == next_pre)[live].all(), "pre mix"
    if layer_input is not None:
        assert (layer_input.clamp(*layer_input_range) == layer_input)[live].all(), "layer input"
    if next_comb is not None:
        # Sinkhorn only scales the rows and columns of `start`, which is softmax(logits) + 1e-6.
        drift = (next_comb / start).log()
        drift = drift - drift.mean(1, keepdim=True)
        drift = drift - drift.mean(2, keepdim=True)
        assert (drift.abs() <= ratio_error)[live].all(), "comb has other logits"
        assert ((next_comb.double().sum(1) - 1).abs() <= column_error)[live].all(), "column sums"
        again = start * drift.exp()
        for axis in [1] + [2, 1] * 19:
            again = again / (again.sum(axis, keepdim=True) + 1e-6)
        assert ((next_comb / again).log().abs() <= scaling_error)[live].all(), "not 20 rounds"
