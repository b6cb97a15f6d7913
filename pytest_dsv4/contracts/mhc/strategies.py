"""Strategies for mHC cases: few shapes, since each can cost a compile, and many values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.mhc.cases import Base, MhcCase, Token, Values, Weights
from pytest_dsv4.contracts.mhc.limits import limits_of, no_tokens, norms_of, parts_of, refusal
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.core.clauses import Scope, rows_over

ORDINARY: tuple[Values, ...] = ("sparse", "noise", "outliers", "edges", "single")
FEW_TERMS: tuple[Values, ...] = ("single", "sparse", "edges")
"""On which the bound is tightest."""
_SMALLEST_MODEL = 4096


@dataclass(frozen=True)
class Batches:
    """Cases whose every step holds at least one token of the kind under test."""

    values: tuple[Values, ...] = ORDINARY
    exponents: tuple[int, ...] = (0,)
    beside: tuple[Values, ...] = ORDINARY
    least_beside: int = 0
    fns: tuple[Weights, ...] = ("dense", "dense", "sparse")
    gains: tuple[int, ...] = (0, -3, -6)
    bases: tuple[Base, ...] = ("noise", "diagonal", "triangular")
    steps: tuple[int, ...] = (1,)
    counts: tuple[int, ...] = (1, 2, 6, 16, 17, 33, 64)
    """Engines compile one projection for all batches of up to 64 tokens."""
    cpu_counts: tuple[int, ...] = (1, 2, 3, 6)
    soak_counts: tuple[int, ...] = ()
    """On a GPU, beside `counts`."""
    one_width: bool = False
    """Outside a soak."""
    normed: bool | None = None
    """Where the target leaves the choice."""

    def __call__(self, scope: Scope) -> st.SearchStrategy[MhcCase]:
        return drawn(lambda drawing: self._draw(drawing, scope))

    def _draw(self, drawing: Drawing, scope: Scope) -> MhcCase:
        limits, parts, pick = limits_of(scope.target), parts_of(scope.target), drawing.pick
        soaks, norms = scope.profile == "soak", norms_of(scope.target)
        counts = self.counts + self.soak_counts * soaks
        count = pick(*(counts if scope.on_gpu else self.cpu_counts))
        count = count and min(max(count, limits.min_rows), limits.max_rows)
        case = MhcCase(
            tokens=count,
            hidden=pick(*widths(scope)[: 1 if self.one_width and not soaks else None]),
            steps=tuple(self._draw_step(drawing, count) for _ in range(pick(*self.steps))),
            parts=parts,
            normed=self.normed if self.normed in norms else pick(*norms),
            norm_eps=limits.norm_eps,
            seed=drawing.below(256),
        )
        if not parts.projects:
            return case
        return replace(case, fn=pick(*self.fns), gain=pick(*self.gains), base=pick(*self.bases))

    def _draw_step(self, drawing: Drawing, count: int) -> tuple[Token, ...]:
        others = min(drawing.pick(*range(self.least_beside, 4)), max(count - 1, 0))
        step = [Token(drawing.pick(*self.beside)) for _ in range(others)]
        tested = Token(drawing.pick(*self.values), drawing.pick(*self.exponents))
        step.insert(others - drawing.below(others + 1), tested)
        return tuple(step)


def widths(scope: Scope) -> list[int]:
    """A CPU keeps to those below a model's, if the target takes any."""
    declared = sorted(limits_of(scope.target).hidden)
    small = [hidden for hidden in declared if hidden < _SMALLEST_MODEL]
    return small if small and scope.device == "cpu" and scope.profile != "soak" else declared


def examples(*cases: MhcCase) -> Callable[[Scope], Iterator[MhcCase]]:
    """Each as the target takes it: with its parts, and its least width."""

    def fitted(scope: Scope) -> Iterator[MhcCase]:
        target = scope.target
        for case in cases:
            own = replace(
                case,
                hidden=widths(scope)[0],
                parts=parts_of(target),
                normed=norms_of(target)[0],
                norm_eps=limits_of(target).norm_eps,
            )
            if not refusal(own, target):
                yield own

    return fitted


def batch(tokens: int, *values: Values, gain: int = 0, base: Base = "noise") -> MhcCase:
    return MhcCase(tokens, _SMALLEST_MODEL, (tuple(map(Token, values)),), gain=gain, base=base)


SEVERAL = Batches(counts=(2, 6, 17, 33, 64), cpu_counts=(2, 3, 6))
_CHANGING = Batches(steps=(2, 3), cpu_counts=(1, 2))

STANDARD_CASES = {
    "no-tokens": Cases(Batches(counts=(0,), cpu_counts=(0,)), weight=0.05, limits=[no_tokens]),
    "leaves-inputs": Cases(Batches(), weight=0.25),
    "reused-buffers": Cases(_CHANGING, weight=0.25),
    "independent-rows": Cases(
        replace(SEVERAL, steps=(2,)), weight=0.25, limits=[rows_over(1)], level="required"
    ),
    "current-stream": Cases(Batches(), weight=0.125),
    "graph-replay": Cases(_CHANGING, weight=0.25),
    "repeatable": Cases(Batches(), weight=0.25),
    "replay-bits": Cases(_CHANGING, weight=0.125),
    "result-form": Cases(SEVERAL, weight=0.125),
}
