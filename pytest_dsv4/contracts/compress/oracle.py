"""Each entry is the one that its request's accepted tokens give. docs/compress.md has the bound."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from pytest_dsv4.contracts import quantising, records
from pytest_dsv4.contracts.compress.cases import CompressCase
from pytest_dsv4.contracts.compress.limits import limits_of
from pytest_dsv4.contracts.formats import E2M1, E4M3
from pytest_dsv4.contracts.intervals import LEAST_NORMAL, ROUNDOFF, Interval
from pytest_dsv4.contracts.norm_rope import mixed, normed, turned
from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.contracts.quantising import nearest
from pytest_dsv4.core.errors import AdapterError, Violation
from pytest_dsv4.core.pictures import Picture


def windows(call: Call, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, window, ...]: the kv, the gates and the positions of the tokens that end at `rows`.

    Of all that were ever sent for a place and a position, the last is the one that stands: a
    rejected draft is sent anew, and a new request starts again from 0. The log of them is kept
    among the staged tensors, which outlive a step.
    """
    case, log = call.case, call.inputs
    live = slice(case.steps[call.step].tokens)
    places, positions = log["requests"][live].long(), log["positions"][live]
    sent = torch.stack((log["kv"][live], log["gate"][live]), 1)
    if not call.step:
        log["sent"] = sent[:0]
        log["last sent"] = places.new_zeros(case.max_requests + 1, case.max_seq_len)
    # Padding, whose place is -1, lands in the spare row.
    log["last sent"][places, positions] = len(log["sent"]) + torch.arange(
        len(sent), device=rows.device
    )
    log["sent"] = torch.cat((log["sent"], sent))
    window = case.ratio * case.columns // case.width
    at = positions[rows, None] + torch.arange(1 - window, 1, device=rows.device)
    kv, gate = log["sent"][log["last sent"][places[rows, None], at.clamp(min=0)]].double().unbind(2)
    return kv, gate, at


def overlapped(window: Tensor) -> Tensor:
    """At ratio 4: the first halves of the group before, and the second halves of this one."""
    first, second = window.chunk(2, -1)
    return torch.cat((first[:, :4], second[:, 4:]), 1)


def pooled(kv: Tensor, gate: Tensor, positions: Tensor, position_bias: Tensor) -> Interval:
    """Each channel's own softmax over the window, as fp32 can compute it."""
    ratio, exists = len(position_bias), positions[..., None] >= 0
    scores = gate + position_bias[positions % ratio]
    if ratio == 4:
        kv, scores = overlapped(kv), overlapped(scores)
    shares = scores.where(exists, -math.inf).softmax(1)
    relative = 16 * (scores.abs().amax(1) + kv.shape[1] + 1) * ROUNDOFF
    error = relative * (shares * kv.abs()).sum(1) + LEAST_NORMAL * kv.abs().sum(1)
    return Interval.around((shares * kv).sum(1), error)


def rounded_through_fp4(entries: Interval) -> Interval:
    """To e2m1, under the e4m3 scale that is nearest to a sixth of each 16 values' largest."""
    wide = entries.widened(4 * ROUNDOFF * entries.most)
    groups = Interval(*(torch.unflatten(end, 1, (-1, 16)) for end in wide))
    largest = (size.amax(2, keepdim=True) for size in (groups.least, groups.most))
    scales = [nearest((size / E2M1.largest).clamp(min=2**-9), E4M3) for size in largest]
    ends = torch.stack([nearest(end / scale, E2M1) * scale for end in groups for scale in scales])
    return Interval(ends.amin(0).flatten(1), ends.amax(0).flatten(1))


def may_write(case: CompressCase, step: int, staged: dict[str, Tensor]) -> dict[str, Tensor]:
    if not case.pool:
        return {}
    slots = staged["slots"][: case.steps[step].tokens]
    sink = slots.new_zeros(int(case.sink_slot and not case.pool.first_page))
    return {"cache": records.bytes_of(torch.cat((slots, sink)), case.pool)}


def judge(call: Call) -> Compressed:
    return Compressed(call)


class Compressed(Judged):
    """One step's entries, and the interval in which each channel must lie."""

    def __init__(self, call: Call) -> None:
        self.case, self.when, self._got = call.case, call.when, call.outputs
        self.tokens = call.case.steps[call.step].tokens
        inputs, limits = call.inputs, limits_of(call.target)
        self.places, self.positions = (
            inputs[name][: self.tokens].clone() for name in ("requests", "positions")
        )
        ends = (self.places >= 0) & ((self.positions + 1) % self.case.ratio == 0)
        if self.case.pool:
            ends &= inputs["slots"][: self.tokens] >= 0
        self.rows = ends.nonzero().flatten()
        """Those whose token completes an entry."""
        self.slots = inputs["slots"][self.rows] if self.case.pool else None

        pool = pooled(*windows(call, self.rows), inputs["position_bias"]).perhaps_in_bfloat16()
        unit = normed(pool, pool.low.new_ones(()), self.case.epsilon).perhaps_in_bfloat16()
        latent = unit.times(Interval.around(inputs["norm_weight"])).perhaps_in_bfloat16()
        first = self.positions[self.rows] + 1 - self.case.ratio
        due = turned(latent, inputs["cos_sin"][first]).perhaps_in_bfloat16()
        if limits.hadamard and self.case.width == 128:
            due = mixed(due).perhaps_in_bfloat16()
        is_fp4 = self.case.pool and self.case.pool.layout.is_fp4
        if limits.through_fp4 and not self.case.is_v4 and not is_fp4:
            due = rounded_through_fp4(due)
        self.stored, self.returned = due, latent if limits.latent else due
        self.must_return = limits.latent or not self.case.pool
        self._shown: tuple[Tensor, Tensor] | None = None

    @cached_property
    def held(self) -> Tensor:
        """The records of `rows`."""
        pool = self.case.pool
        return records.records_in(self._got["cache"], pool.layout)[self.slots - pool.first_slot]

    @property
    def outputs(self) -> dict[str, Tensor]:
        parts = {"record": self.held} if self.case.pool else {}
        if self.must_return:
            parts["entries"] = self._got["entries"][self.rows]
        return {
            name: part.new_zeros(self.tokens, part.shape[1]).index_copy_(0, self.rows, part)
            for name, part in parts.items()
        }

    def expect_right(self) -> None:
        if self.must_return:
            if "entries" not in self._got:
                raise AdapterError(
                    "compress targets return entries, a tensor of floats, and this one returned "
                    "None; if it can only write a cache, declare requires='cache'"
                )
            got, shape = self._got["entries"], (self.tokens, self.case.width)
            if got.shape != shape:
                seen = f"entries has shape {tuple(got.shape)}, not {shape}"
                raise Violation("wrong", f"{self.when}{seen}", "shape")
            got = got[self.rows].double()
            if (wrong := ~self.returned.holds(got)).any():
                self._blame(~got.isfinite(), got, self.returned, "is", "not-finite")
                self._blame(wrong, got, self.returned, "is", "wrong-entry")
        if self.case.pool:
            record = quantising.judged(self.held, self.case.pool.layout, self.stored)
            if not (record.not_finite | record.not_nearest | record.too_coarse).any():
                return
            for wrong, verb, symptom in (
                (record.not_finite, "is stored as", "not-finite"),
                (record.not_nearest, "is stored as", "wrong-entry"),
                (record.too_coarse, "has too large a scale, and is stored as", "coarse-scale"),
            ):
                self._blame(wrong, record.values, self.stored, verb, symptom)

    def _blame(self, wrong: Tensor, got: Tensor, due: Interval, verb: str, symptom: str) -> None:
        if not wrong.any():
            return
        at = int(wrong.any(1).byte().argmax())
        error = (got[at] - (due.low[at] + due.high[at]) / 2).nan_to_num(math.inf)
        channel = int(error.abs().where(wrong[at], -1).argmax())
        low, high, value = (float(each[at, channel]) for each in (*due, got))
        self._shown = error, wrong[at]

        def seen(row: int) -> str:
            place, position = int(self.places[row]), int(self.positions[row])
            slot = "" if self.slots is None else f", in slot {int(self.slots[at])}"
            return (
                f"position {position} of place {place} completes entry "
                f"{position // self.case.ratio}{slot}. Its channel {channel} {verb} {value:.6g}, "
                f"for a value of {low:.6g} to {high:.6g}; {int(wrong[at].sum())} channels are wrong"
            )

        self.blame_row(torch.arange(self.tokens).to(self.rows) == self.rows[at], seen, symptom)

    def pictures(self, row: int) -> tuple[Picture, ...]:
        if self._shown is None:
            return ()
        error, wrong = self._shown
        drawn = points("right", "right", error, ~wrong), points("wrong", "wrong", error, wrong)
        return (Picture(f"The entry of row {row}", "channel", "error", drawn),)
