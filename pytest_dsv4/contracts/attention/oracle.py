"""Judges one call's result against float64, within a bound derived in docs/attention.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.core.pictures import Picture

ROUNDOFF = 2.0**-8
"""The relative error of one rounding to bf16."""

_ROUNDINGS = 4  # the probabilities, their sum, a partial output, and the output
_SCORE_ERROR = 2.0**-18  # of the sum of a score's terms, taken without their signs
_FLOOR = 2.0**-24  # for probabilities that underflow beside a sink


def keys_among(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Which entries name a slot."""
    entry = torch.arange(indices.shape[1], device=indices.device)
    return (indices >= 0) & (True if lengths is None else entry < lengths[:, None])


def keys_named(indices: Tensor, lengths: Tensor | None, slots: int, first: int = 0) -> Tensor:
    """[tokens, slots]: whether each slot, from `first` on, is one of the token's keys."""
    named = torch.zeros(len(indices), slots + 1, dtype=torch.bool, device=indices.device)
    places = (indices.long() - first).where(keys_among(indices, lengths), slots)
    return named.scatter_(1, places, True)[:, :slots]


def free_tokens(call: Call) -> Tensor | None:
    """Those with a negative length, if there are any. They have no key in either cache."""
    negative = any(row.length < 0 for row in call.case.steps[call.step])
    return call.inputs["lengths"] < 0 if negative else None


def judge(call: Call) -> Attended:
    case, inputs, live = call.case, call.inputs, slice(call.case.heads)
    named = [
        keys_named(inputs[f"{of}indices"], inputs.get(f"{of}lengths"), one.slots, one.first_slot)
        for of, one in case.caches.items()
    ]
    out = call.outputs["out"][:, live]
    if (free := free_tokens(call)) is not None:
        out = out.masked_fill(free[:, None, None], 0)
    return Attended(
        q=inputs["q"][:, live],
        kv=torch.cat([_held(one, inputs, of) for of, one in case.caches.items()]),
        named=torch.cat(named, 1),
        scale=case.scale,
        sink=inputs["sink"][live] if case.sink else None,
        out=out,
        when=call.when,
        first_slots=[(one.first_slot, one.slots) for one in case.caches.values()],
    )


def _held(case: AttentionCase, inputs: dict[str, Tensor], of: str) -> Tensor:
    """A cache's values. Pages with no junk are decoded, since a chain may have written them."""
    if case.page_size and case.junk == "none":
        format = FORMATS[case.format]
        return records.decode(records.records_in(inputs[f"{of}paged_kv"], format), format)
    return inputs[f"{of}clean_kv"]


@dataclass
class Attended(Judged):
    """One call's inputs and result, without the heads that only pad."""

    q: Tensor
    kv: Tensor
    named: Tensor
    scale: float
    sink: Tensor | None
    out: Tensor
    when: str = ""
    first_slots: Sequence[tuple[int, int]] = ()
    """For each cache in `kv`, the number of its first slot, and how many it has."""

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"out": self.out}

    def expect_right(self) -> None:
        if self.passes_in_parts(("q", "named", "out"), 8 * self.q.shape[1] * max(self.kv.shape)):
            return
        shares, due, bound = self.exact
        excess = ((self.out.double() - due).abs() - bound).nan_to_num(nan=math.inf)

        def seen(token: int) -> str:
            ratio = (excess[token] / bound[token]).nan_to_num(nan=-1)
            at = (token, *divmod(int(ratio.argmax()), self.kv.shape[1]))
            text = f"head {at[1]}, column {at[2]} is {float(self.out[at]):.6g}"
            if not self.named[token].any():
                return f"it has no key, but {text}, not 0"
            slot = int((shares[at[:2]] * self.kv[:, at[2]]).abs().argmax())
            return (
                f"{text}, not {float(due[at]):.6g} within {float(bound[at]):.2g}; of its "
                f"{int(self.named[token].sum())} keys, {self._name(slot)} should count most there"
            )

        beyond = (excess > 0).flatten(1).any(1)
        if beyond.any():
            is_finite = self.out.isfinite().flatten(1).all(1)
            self.blame_row(beyond & is_finite & self.named.any(1), seen, "beyond-bound")
            self.blame_row(beyond & self.named.any(1), seen, "not-finite")
            self.blame_row(beyond, seen, "keyless-not-zero")

    expect_within_bound = expect_right

    def _name(self, slot: int) -> str:
        (first, count), *extra = self.first_slots or [(0, len(self.kv))]
        return (
            f"slot {first + slot}" if slot < count else f"extra slot {extra[0][0] + slot - count}"
        )

    def pictures(self, row: int) -> tuple[Picture, ...]:
        _, due, bound = (part[row] for part in self.exact)
        error = (self.out[row].double() - due).abs()
        head = int((error - bound).nan_to_num(nan=math.inf).amax(1).argmax())
        empty = not self.named[row].any()
        ratio, inside = error[head] / (1 if empty else bound[head]), error[head] <= bound[head]
        drawn = (
            points("within", "right", ratio, inside),
            points("beyond", "wrong", ratio, ~inside),
        )
        unit = "error" if empty else "error over its bound"
        return (Picture(f"Token {row}, head {head}", "column", unit, drawn),)

    @cached_property
    def exact(self) -> tuple[Tensor, Tensor, Tensor]:
        """The softmax, the output, and how far from that output a kernel may be."""
        q, kv, masked = self.q.double(), self.kv.double(), ~self.named[:, None, :]
        scores = (q @ kv.T * self.scale).masked_fill(masked, -math.inf)
        total = scores.logsumexp(2, keepdim=True)
        if self.sink is not None:
            total = total.logaddexp(self.sink.double()[:, None])
        shares = (scores - total).exp().masked_fill(masked, 0)
        due = shares @ kv
        terms = (q.abs() @ kv.abs().T * self.scale).masked_fill(masked, 0).amax(2, keepdim=True)
        relative = _ROUNDINGS * ROUNDOFF + 2 * _SCORE_ERROR * terms
        bound = relative * (shares @ kv.abs()) + _FLOOR * (terms > 0)
        return shares, due, bound
