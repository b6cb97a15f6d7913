"""Strategies for dispatch cases."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hypothesis import strategies as st

from pytest_dsv4.contracts.dispatch.cases import DispatchCase, Question, Shape
from pytest_dsv4.contracts.dispatch.oracle import DEDICATED_HEADS, DEDICATED_TOPKS
from pytest_dsv4.core.clauses import Scope

_HEADS = (*DEDICATED_HEADS, 1, 12, 24, 96, 127, 129, 256)
_TOKENS = (1, 64, 65, 4096)
_TOPKS = (512, *DEDICATED_TOPKS, 2048, 640, 1)

_ANY_TOKENS = st.sampled_from(_TOKENS) | st.integers(1, 130)
# Few questions of any widths would be served but for one thing, and only those test that thing.
_DEDICATED = st.builds(
    Question,
    st.sampled_from(DEDICATED_HEADS),
    _ANY_TOKENS,
    st.sampled_from((512, *DEDICATED_TOPKS)),
    st.none(),
)
ANY = _DEDICATED | st.builds(
    Question,
    st.sampled_from(_HEADS) | st.integers(1, 300),
    _ANY_TOKENS,
    st.sampled_from(_TOPKS) | st.integers(1, 4096),
    st.none(),
)
OVERRIDDEN = st.builds(
    Question,
    st.sampled_from(DEDICATED_HEADS),
    st.just(1),
    st.just(512),
    st.sampled_from((True, None, False)),
)


@dataclass(frozen=True)
class Asking:
    shape: Shape
    questions: st.SearchStrategy[Question] = ANY

    def __call__(self, scope: Scope) -> st.SearchStrategy[DispatchCase]:
        lists = st.lists(self.questions, min_size=1, max_size=16)
        return lists.map(lambda asked: DispatchCase(self.shape, tuple(asked)))


def repeated(*shapes: Shape) -> Callable[[Scope], st.SearchStrategy[DispatchCase]]:
    """Two head counts, each asked about at two token counts."""

    def case(shape: Shape, heads: Sequence[int]) -> DispatchCase:
        return DispatchCase(
            shape, tuple(Question(h, tokens) for tokens in (1, 2) for h in heads[:2])
        )

    return lambda scope: st.builds(case, st.sampled_from(shapes), st.permutations((8, 16, 64, 256)))


def grid(shape: Shape) -> Callable[[Scope], list[DispatchCase]]:
    """Every combination of the widths and limits that matter."""
    sizes = itertools.product(_HEADS, _TOKENS, sorted(set(_TOPKS)))
    questions = tuple(Question(*size) for size in sizes)
    return lambda scope: [DispatchCase(shape, questions)]
