"""The call that saved tensors stand for."""

from __future__ import annotations

from pytest_dsv4.contracts.mhc.cases import MhcCase, Parts, Token
from pytest_dsv4.contracts.mhc.limits import limits_of, norms_of, parts_of
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.core.validation import require

NEEDS = ("streams or embedding",)

_BY_TOKEN = ("streams", "embedding", "x", "post", "comb", "pre_mix")


def case_of(saved: Saved) -> Recorded:
    """A target gets the inputs of the parts that it does."""
    if "streams" in saved:
        tokens, _, hidden = saved.shape("streams", "tokens 4 hidden")
    else:
        tokens, hidden = saved.shape("embedding", "tokens hidden")
    saved.need(*("post", "comb") * ("x" in saved), *("scale", "base") * ("fn" in saved))
    parts = Parts("fn" in saved, "x" in saved, "streams" not in saved, "pre_mix" in saved)
    normed = "norm_weight" in saved and "layer_input" in parts.results
    epsilon = saved.number("norm_eps", float, 1e-6)
    if target := saved.target:
        parts, norms = parts_of(target), norms_of(target)
        normed = normed if normed in norms else norms[0]
        epsilon = saved.number("norm_eps", float, limits_of(target).norm_eps)
    like = MhcCase(tokens, hidden, ((Token(),),), parts, normed, norm_eps=epsilon)
    if lacking := [name for name in like.given if name not in saved]:
        raise NotRun(f"takes {lacking[0]}, which the file lacks")
    case = saved.recorded(Recorded(like), tokens, *_BY_TOKEN)
    for name, tensor in case.tensors.items():
        is_legal = tensor.isfinite() | (tensor.isnan() & (name in _BY_TOKEN))
        require(is_legal.all(), f"{name} is not finite")
    return case
