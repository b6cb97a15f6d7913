"""Judges one call, each token by its own inputs alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy
from torch import Tensor

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.intervals import Interval
from pytest_dsv4.contracts.mhc import KERNEL, bounds
from pytest_dsv4.contracts.mhc.limits import Precision, limits_of
from pytest_dsv4.contracts.oracles import Call, Judged, points
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.harness.run.bits import first_true

_SYMPTOMS = {
    "new_streams": "new-streams",
    "next_post": "post-mix",
    "next_pre": "pre-mix",
    "layer_input": "layer-input",
}


def judge(call: Call) -> Mixed:
    precision = limits_of(call.target).precision
    return Mixed(call.inputs, call.outputs, precision, call.case.norm_eps, call.when)


@dataclass
class Mixed(Judged):
    inputs: Tensors
    results: Tensors
    """Those that the target gave, by name."""
    precision: Precision
    norm_eps: float
    when: str = ""

    @property
    def outputs(self) -> Tensors:
        return self.results

    def expect_right(self) -> None:
        for rows, due in self.dues():
            got = {name: result[rows].double() for name, result in self.results.items()}
            tokens = _Tokens(self.when, rows.start, due.free)
            for name in filter(got.__contains__, _SYMPTOMS):
                tokens.expect_within(name, got[name], due.ranges[name])
            if due.comb and "next_comb" in got:
                tokens.expect_balanced(got["next_comb"], due.comb)

    def dues(self) -> Iterator[tuple[slice, bounds.Due]]:
        """A few tokens at a time, since each takes megabytes in float64."""
        tokens = {name: self.inputs[name] for name in KERNEL.row_inputs if name in self.inputs}
        weights = {n: each.double() for n, each in self.inputs.items() if n in KERNEL.constants}
        streams = next(iter(tokens.values()))
        at_once = (2**21 if streams.is_cuda else 2**17) // streams.shape[-1]
        for first in range(0, len(streams), at_once):
            rows = slice(first, first + at_once)
            some = {name: each[rows].double() for name, each in tokens.items()}
            yield rows, bounds.due(some, weights, self.precision, self.norm_eps)


@dataclass
class _Tokens:
    """Some of a batch's, from `first` on."""

    when: str
    first: int
    free: Tensor

    def expect_within(self, name: str, got: Tensor, due: Interval) -> None:
        def seen(at: tuple[int, ...]) -> str:
            return f"not between {due.low[at]:.8g} and {due.high[at]:.8g}"

        self._expect(due.holds(got), name, got, seen, _SYMPTOMS[name])

    def expect_balanced(self, got: Tensor, due: bounds.Comb) -> None:
        """An error in a logit can grow with each round, so what it alters is checked apart."""
        drift = (got / due.start).log()
        drift = drift - drift.mean(1, keepdim=True)
        residue = drift - drift.mean(2, keepdim=True)

        def is_no_scaling(at: tuple[int, ...]) -> str:
            exact = bounds.balanced(due.start)[at]
            return f"not near {exact:.8g}, and no scaling of rows and columns explains it"

        # One wrong entry shows in all sixteen, so the message names the furthest.
        holds = residue.abs() <= due.ratio_error
        holds |= residue.abs() < residue.abs().amax((1, 2), keepdim=True)
        self._expect(holds, "next_comb", got, is_no_scaling, "comb-logits")

        sums = got.sum(1, keepdim=True).expand_as(got)
        holds = (sums - 1).abs() <= bounds.COLUMN_ERROR
        self._expect(
            holds, "next_comb", got, lambda at: f"in a column of sum {sums[at]:.8g}", "column-sums"
        )

        again = bounds.balanced(due.start * residue.exp())
        holds = (got / again).log().abs() <= due.scaling_error
        self._expect(
            holds, "next_comb", got, lambda at: f"but 20 rounds give {again[at]:.8g}", "sinkhorn"
        )

    def _expect(
        self,
        holds: Tensor,
        name: str,
        got: Tensor,
        seen: Callable[[tuple[int, ...]], str],
        symptom: str,
    ) -> None:
        bad = ~holds.flatten(1) & ~self.free[:, None]
        if bad.any():
            at = tuple(map(int, numpy.unravel_index(first_true(bad), got.shape)))
            token, values, wrong = self.first + at[0], got[at[0]].flatten(), bad[at[0]]
            what = f"{name}{[token, *at[1:]]} is {got[at]:.8g}, {seen(at)}"
            violation = Violation("wrong", f"{self.when}token {token}: {what}", symptom)
            drawn = (
                points("right", "right", values, ~wrong),
                points("wrong", "wrong", values, wrong),
            )
            violation.pictures = (Picture(f"{name} of token {token}", "element", "value", drawn),)
            raise violation
