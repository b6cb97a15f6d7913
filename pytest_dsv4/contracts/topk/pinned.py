"""Fixed cases: the small inputs of public bug reports, fitted to a target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_dsv4.contracts.topk.case import Row, TopkCase
from pytest_dsv4.contracts.topk.layout import Layout, lay_out, most_rows, most_width
from pytest_dsv4.contracts.topk.limits import refusal
from pytest_dsv4.core.clauses import Scope


@dataclass(frozen=True)
class Example:
    k: int
    rows: Sequence[Row]
    layout: Layout = field(default_factory=Layout)
    then: Sequence[Sequence[Row]] = ()
    """Further steps."""
    adjust: Callable[[TopkCase], TopkCase] = lambda case: case


def examples(*listed: Example) -> Callable[[Scope], Iterator[TopkCase]]:
    """Those that are within the target's limits, and small enough for the device."""

    def fitted(scope: Scope) -> Iterator[TopkCase]:
        for example in listed:
            steps = (example.rows, *example.then)
            widest = max(row.start + row.length for step in steps for row in step)
            if len(example.rows) <= most_rows(scope) and widest <= most_width(scope):
                case = example.adjust(lay_out(scope, example.k, steps, example.layout))
                if refusal(case, scope.target) is None:
                    yield case

    return fitted
