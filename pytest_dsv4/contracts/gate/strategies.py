"""Strategies for gate cases: some backends of a given kind, among capable ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.gate.cases import GateCase
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.records import Backend

# None is part of another, or of an ordinary word, so a message names one only on purpose.
_NAMES = ("AlderMLA", "BirchIndexer", "CedarSWA", "DamsonSparse", "ElmDense", "FirLinear")

Flaw = Callable[[Drawing, Backend, int], Backend]


def no_device_lengths(drawing: Drawing, backend: Backend, max_query_len: int) -> Backend:
    return replace(backend, device_query_lengths=False)


def weak_graphs(drawing: Drawing, backend: Backend, max_query_len: int) -> Backend:
    """Below `ALWAYS`, with no bound, or one that is too low, or one that means nothing."""
    weak = replace(backend, graph_support="UNIFORM_BATCH")
    return drawing.pick(
        weak,
        replace(weak, bound=max_query_len - 1),
        replace(weak, graph_support="UNIFORM_SINGLE_TOKEN_DECODE"),
        replace(weak, graph_support="NEVER"),
        replace(weak, graph_support="NEVER", bound=max_query_len),
    )


def bounded_graphs(drawing: Drawing, backend: Backend, max_query_len: int) -> Backend:
    bound = max_query_len + drawing.pick(0, 1, 60)
    return replace(backend, graph_support="UNIFORM_BATCH", bound=bound)


def any_flaw(drawing: Drawing, backend: Backend, max_query_len: int) -> Backend:
    both = no_device_lengths(drawing, backend, max_query_len)
    return drawing.pick(both, *(weak_graphs(drawing, b, max_query_len) for b in (backend, both)))


@dataclass(frozen=True)
class Gates:
    flaws: tuple[Flaw, ...] = ()
    """One backend gets each."""
    enabled: bool = True

    def __call__(self, scope: Scope) -> st.SearchStrategy[GateCase]:
        return drawn(self.draw_case)

    def draw_case(self, drawing: Drawing) -> GateCase:
        max_query_len = drawing.pick(2, 6, 3, 8)
        count = max(1, len(self.flaws)) + drawing.pick(0, 1, 2, 4)
        backends = [Backend(name) for name in _NAMES[:count]]
        places = list(range(count))
        for flaw in self.flaws:
            place = places.pop(drawing.below(len(places)))
            backends[place] = flaw(drawing, backends[place], max_query_len)
        return GateCase(tuple(backends), max_query_len, self.enabled)
