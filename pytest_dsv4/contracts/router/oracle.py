"""Judges one call's result.

Any order of a row's experts is legal, and so is any choice among keys whose intervals overlap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pytest_dsv4.contracts.intervals import ROUNDOFF, Interval
from pytest_dsv4.contracts.oracles import Call, Judged, picture_of_choice
from pytest_dsv4.contracts.router import intervals
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.pictures import Picture, series
from pytest_dsv4.harness.run.bits import as_integers


def judge(call: Call) -> Routing:
    case, inputs, live = call.case, call.inputs, call.case.steps[call.step].live
    logits, bias, live = inputs["logits"], inputs["bias"], case.rows if live is None else live
    listed = (
        listed_for(inputs["token_ids"], inputs["hash_table"], live) if case.vocabulary else None
    )
    bias = bias if listed is None else torch.zeros_like(bias)
    return Routing(
        logits,
        bias,
        case.top_k,
        case.scale,
        live,
        **call.outputs,
        when=call.when,
        listed=listed,
        shared=case.shared_experts,
        plain_softplus=case.plain_softplus,
    )


def listed_for(token_ids: Tensor, hash_table: Tensor, live: int) -> Tensor:
    """Each row's experts. A padded row's token may be anything."""
    is_live = torch.arange(len(token_ids), device=token_ids.device) < live
    return hash_table[token_ids.long().where(is_live, 0)]


@dataclass
class Routing(Judged):
    """One call's inputs and result."""

    logits: Tensor
    bias: Tensor
    top_k: int
    scale: float
    live: int
    weights: Tensor
    ids: Tensor
    packed: Tensor | None = None
    when: str = ""
    listed: Tensor | None = None
    """Under hash routing, the experts of each row's token."""
    shared: int = 0
    """How many columns follow the `top_k` routed ones."""
    plain_softplus: bool = False

    @property
    def outputs(self) -> dict[str, Tensor]:
        packed = {} if self.packed is None else {"packed": self.packed}
        return {"ids": self.ids, "weights": self.weights, **packed}

    def expect_right(self) -> None:
        """A row with a NaN key need only hold distinct experts. An infinite score has no weight."""
        self._expect_well_formed()
        if self.listed is None:
            self._expect_largest()
        else:
            self._expect_listed(self.listed)
        self._expect_weights()
        if self.shared:
            self._expect_shared_weights()
        if self.packed is not None:
            self._expect_packed(self.packed)

    def expect_ties_to(self, rule: str) -> None:
        """Judged where every fp32 router must see a tie, unless the exact keys say otherwise."""
        self._expect_well_formed()
        self._expect_largest()
        low, high = self._keys
        exact = intervals.exact_scores(self.logits) + self.bias.double()
        expert = torch.arange(self.logits.shape[1], device=self.ids.device)
        bias = self.bias.expand_as(self.logits)

        def pairs(values: Tensor) -> tuple[Tensor, Tensor]:
            return values.gather(1, self._picks)[:, :, None], values[:, None, :]

        twins = torch.eq(*pairs(self.logits)) & torch.eq(*pairs(bias))
        certain = torch.eq(*pairs(low.where(low == high, math.nan))) & torch.le(*pairs(exact))
        took, left = pairs(expert.expand_as(self.logits))
        preferred = left < took if rule == "lowest" else left > took
        wrong = (twins | certain) & preferred & (~self._taken & self._is_live)[:, None, :]

        def seen(row: int, at: int) -> str:
            slot, other = divmod(at, len(expert))
            return (
                f"took {self._name(row, int(self.ids[row, slot]))}, left {self._name(row, other)}"
            )

        self.blame_slot(wrong.flatten(1), seen, "tie-rule")

    def pictures(self, row: int) -> tuple[Picture, ...]:
        scores, ids = intervals.exact_scores(self.logits[row]), self.ids[row, : self.top_k].long()
        taken = scores[ids.clamp(0, len(scores) - 1)]
        due = torch.cat((taken / taken.sum() * self.scale, taken.new_ones(self.shared)))
        due, slots = due * (row < self.live), range(len(due))
        weights = (
            series("due", "missed", slots, due.tolist()),
            series("returned", "wrong", slots, self.weights[row].tolist()),
        )
        return (
            picture_of_choice(f"Row {row}", "expert", scores + self.bias, ids),
            Picture(f"The weights of row {row}", "slot", "weight", weights),
        )

    @cached_property
    def _is_live(self) -> Tensor:
        return torch.arange(len(self.logits), device=self.logits.device)[:, None] < self.live

    @cached_property
    def _is_ranked(self) -> Tensor:
        return self._is_live & ~self._keys.low.isnan().any(1, keepdim=True)

    @cached_property
    def _scores(self) -> Interval:
        return intervals.scores(self.logits, self.plain_softplus)

    @cached_property
    def _keys(self) -> Interval:
        return intervals.keys(self._scores, self.bias)

    @cached_property
    def _picks(self) -> Tensor:
        """The routed columns of `ids`, safe to index with."""
        return self.ids[:, : self.top_k].long().where(self._is_live, 0)

    @cached_property
    def _taken(self) -> Tensor:
        return torch.zeros_like(self.logits, dtype=torch.bool).scatter_(1, self._picks, True)

    @cached_property
    def _weight_bounds(self) -> Interval:
        taken = Interval(*(bound.gather(1, self._picks) for bound in self._scores))
        return intervals.weights(taken, self.scale)

    @cached_property
    def _has_weights(self) -> Tensor:
        return self._is_ranked & ~self.logits.isposinf().any(1, keepdim=True)

    @cached_property
    def _wrong_weights(self) -> Tensor:
        (low, high), got = self._weight_bounds, self.weights[:, : self.top_k].double()
        return self._has_weights & ~((got >= low) & (got <= high))

    def _expect_well_formed(self) -> None:
        (rows, experts), live = self.logits.shape, self._is_live
        for name, tensor in self.outputs.items():
            if tensor.shape != (due := (rows, self.top_k + self.shared)):
                seen = f"{name} has shape {tuple(tensor.shape)}, not {due}"
                raise Violation("wrong", self.when + seen, "shape")
        ids = self.ids.long()
        picks, last = ids.tensor_split([self.top_k], dim=1)
        ordered = picks.sort(dim=1).values
        routed = ~live & ((ids != -1) | (self.weights != 0))
        misnamed = live & (last != torch.arange(experts, experts + self.shared, device=ids.device))
        outside = live & ((picks < 0) | (picks >= experts))
        repeated = live & (ordered[:, 1:] == ordered[:, :-1])
        if not torch.cat((routed, misnamed, outside, repeated), dim=1).any():
            return
        self.blame_row(
            routed.any(1),
            lambda row: (
                f"it is padding, with {self.live} rows live, but has ids {ids[row].tolist()} "
                f"and weights {self.weights[row].tolist()}, not -1 and 0"
            ),
            "routes-padding",
        )
        self.blame_slot(
            misnamed,
            lambda row, at: (
                f"column {self.top_k + at} is not the shared expert, {experts + at}: "
                f"{ids[row].tolist()}"
            ),
            "shared-id",
        )
        self.blame_row(
            outside.any(1),
            lambda row: f"an id is out of range: {ids[row].tolist()}, with {experts} experts",
            "out-of-range",
        )
        self.blame_row(
            repeated.any(1),
            lambda row: f"an expert was taken twice: {ids[row].tolist()}",
            "taken-twice",
        )

    def _expect_largest(self) -> None:
        """No expert that was left is surely better than one that was taken."""
        taken = self._keys.high.gather(1, self._picks)
        left = self._keys.low.masked_fill(self._taken, -math.inf)

        def seen(row: int) -> str:
            took, missed = int(self.ids[row, taken[row].argmin()]), int(left[row].argmax())
            return f"took {self._name(row, took)}, missed {self._name(row, missed)}"

        beaten = self._is_ranked[:, 0] & (left.amax(1) > taken.amin(1))
        if beaten.any():
            # Weights are scores, so where they are wrong the same fault explains the choice.
            self.blame_row(beaten & ~self._wrong_weights.any(1), seen, "misses-larger")
            self.blame_row(beaten, seen, "weight")

    def _expect_listed(self, listed: Tensor) -> None:
        self.blame_row(
            self._is_live[:, 0] & ~self._taken.gather(1, listed.long()).all(1),
            lambda row: (
                f"took {self._picks[row].tolist()}, where the table has {listed[row].tolist()}"
            ),
            "not-listed",
        )

    def _expect_weights(self) -> None:
        (low, high), got = self._weight_bounds, self.weights

        def seen(row: int, slot: int) -> str:
            exact = intervals.exact_scores(self.logits[row, self._picks[row]])
            due = float(exact[slot] / exact.sum() * self.scale)
            expert, weight = int(self.ids[row, slot]), float(got[row, slot])
            text = f"{self._name(row, expert)} has weight {weight:.9g}"
            if not low[row, slot] > 0:
                return f"{text}, not 0 to {high[row, slot]:.9g}"
            bound = float(high[row, slot] if weight > due else low[row, slot])
            off, allowed = (abs(value / due - 1) / ROUNDOFF for value in (weight, bound))
            return f"{text}, not {due:.9g}: off by {off:.3g} roundoffs, of {allowed:.3g} allowed"

        self.blame_slot(self._wrong_weights, seen, "weight")

    def _expect_shared_weights(self) -> None:
        """The model adds a shared expert's output as it is, whatever the scores and the scale."""
        got = self.weights[:, self.top_k :].double()
        self.blame_slot(
            self._has_weights & ~((got - 1).abs() <= intervals.shared_error(self.top_k)),
            lambda row, at: f"the shared expert has weight {got[row, at]:.9g}, not 1",
            "shared-weight",
        )

    def _expect_packed(self, packed: Tensor) -> None:
        """From the target's own ids and weights, so it is exact. Any NaN stands for NaN."""
        rounded = self.weights.float().bfloat16().where(self._is_live, 0)
        got = packed.long() & 0xFFFFFFFF
        bits = as_integers(rounded).long() & 0xFFFF
        bits = torch.where(rounded.isnan() & (got & 0x7FFF > 0x7F80), got & 0xFFFF, bits)
        due = (self.ids.long() & 0xFFFF) << 16 | bits
        self.blame_slot(
            got != due,
            lambda row, slot: (
                f"id {self.ids[row, slot]} with weight {self.weights[row, slot]:.9g} is packed as "
                f"{int(got[row, slot]):#010x}, not {int(due[row, slot]):#010x}"
            ),
            "packing",
        )

    def _name(self, row: int, expert: int) -> str:
        logit, bias = self.logits[row, expert], float(self.bias[expert])
        key = float(intervals.exact_scores(logit)) + bias
        return f"expert {expert} (logit {float(logit):.9g}, bias {bias:.9g}, key {key:.9g})"
