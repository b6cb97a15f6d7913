"""Each named record is a legal quantisation of its token. Guards watch every other byte."""

from __future__ import annotations

import functools

from torch import Tensor

from pytest_dsv4.contracts import norm_rope, quantising, records
from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.intervals import LEAST_NORMAL, ROUNDOFF, Interval
from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.contracts.store.cases import StoreCase
from pytest_dsv4.core.pictures import Picture


def due_from(case: StoreCase, inputs: Tensors) -> Interval:
    """[tokens, width], before it is quantised. A writer may round to bf16 after any step."""
    due = Interval.around(inputs["values"][: case.tokens])
    if "norm_weight" in inputs:
        unit = norm_rope.normed(due, due.low.new_ones(()), case.epsilon).perhaps_in_bfloat16()
        due = unit.times(Interval.around(inputs["norm_weight"]))
        due = due.widened(ROUNDOFF * due.most + 2 * LEAST_NORMAL).perhaps_in_bfloat16()
    if "cos_sin" in inputs:
        first = inputs["positions"][: case.tokens] // case.ratio * case.ratio - case.first_position
        rows = inputs["cos_sin"][first.where(inputs["slots"] >= 0, 0)]
        due = norm_rope.turned(due, rows).perhaps_in_bfloat16()
    return norm_rope.mixed(due).perhaps_in_bfloat16() if case.hadamard else due


def namings(case: StoreCase, slots: Tensor) -> Tensor:
    """[slots of the pool]: how many tokens name each."""
    return (slots[slots >= 0] - case.pool.first_slot).bincount(minlength=case.pool.slots)


def bound_tokens(case: StoreCase, inputs: Tensors) -> Tensor:
    """[tokens]. A record is free if two tokens name it, or if its token is not finite."""
    slots = inputs["slots"]
    alone = namings(case, slots)[(slots - case.pool.first_slot).clamp(min=0)] == 1
    return (slots >= 0) & alone & inputs["values"][: case.tokens].isfinite().all(1)


def may_write(case: StoreCase, step: int, staged: Tensors) -> Tensors:
    return {"cache": records.bytes_of(staged["slots"], case.pool)}


class Stored(Judged):
    def __init__(self, call: Call) -> None:
        self.case: StoreCase = call.case
        self.inputs, self.when, self.format = call.inputs, call.when, call.case.pool.layout
        self.bound = bound_tokens(self.case, call.inputs)[:, None]
        self._at = (call.inputs["slots"] - self.case.pool.first_slot).clamp(min=0)
        self.held = records.records_in(call.outputs["cache"], self.format)[self._at] * self.bound

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"records": self.held}

    @functools.cached_property
    def due(self) -> Interval:
        return due_from(self.case, self.inputs)

    @functools.cached_property
    def seen(self) -> quantising.Quantised:
        return quantising.judged(self.held, self.format, self.due)

    def expect_right(self) -> None:
        seen = self.seen
        if not ((seen.not_finite | seen.not_nearest | seen.too_coarse) & self.bound).any():
            return
        before = records.records_in(self.inputs["cache"], self.format)[self._at]
        is_wrong = (seen.not_finite | seen.not_nearest | seen.too_coarse).any(1)
        stale = (self.held == before).all(1) & is_wrong & self.bound[:, 0]
        self.blame_row(stale, lambda row: f"{self._slot(row)} was not written", "not-written")
        self.blame_slot(seen.not_finite & self.bound, self._value, "not-finite")
        self.blame_slot(seen.not_nearest & self.bound, self._value, "wrong-value")
        self.blame_slot(seen.too_coarse & self.bound, self._scale, "coarse-scale")

    def expect_ties_to(self, rule: str) -> None:
        """The canonical bytes, whose ties go to even. The values must reach the record as given."""
        self.expect_right()
        due = quantising.canonical(self.inputs["values"][: self.case.tokens], self.format)
        differs = ((self.held != due) & self.bound)[:, : -1 if self.format.plain else None]

        def seen(row: int, at: int) -> str:
            got, canonical = int(self.held[row, at]), int(due[row, at])
            return f"byte {at} of {self._slot(row)} is {got:#04x}, not {canonical:#04x}"

        self.blame_slot(differs, seen, "not-canonical")

    def pictures(self, row: int) -> tuple[Picture, ...]:
        wrong = (self.seen.not_nearest | self.seen.too_coarse)[row]
        error = self.seen.values[row] - (self.due.low[row] + self.due.high[row]) / 2
        drawn = points("right", "right", error, ~wrong), points("wrong", "wrong", error, wrong)
        return (Picture(f"Token {row}", "column", "stored minus due", drawn),)

    def _slot(self, row: int) -> str:
        return f"slot {int(self.inputs['slots'][row])}"

    def _value(self, row: int, column: int) -> str:
        low, high = (f"{end[row, column].item():.7g}" for end in self.due)
        due = low if low == high else f"{low} to {high}"
        text = f"{self._slot(row)} holds {self.seen.values[row, column].item():.7g}"
        if column < self.format.quantised:
            text += f", under the scale {self._of_group(row, column)[0]:.7g},"
        return f"{text} in column {column}, whose value is {due}"

    def _scale(self, row: int, column: int) -> str:
        scale, most = self._of_group(row, column)
        place = f"{self._slot(row)} has the scale {scale:.7g} from column {column}"
        return f"{place}, where no more than {most:.7g} is needed"

    def _of_group(self, row: int, column: int) -> tuple[float, float]:
        """Its scale, and the coarsest that is legal."""
        at = row, column // self.format.group
        scales = records.scales_of(self.held, self.format)
        return float(scales[at]), float(quantising.coarsest_scales(self.due, self.format)[at])


judge = Stored
