"""Strategies for round trips, in each format that both stages name."""

from __future__ import annotations

from collections.abc import Iterator

from hypothesis import strategies as st

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.formats import FormatName
from pytest_dsv4.contracts.gather import limits as gathering
from pytest_dsv4.contracts.gather.strategies import reading_all
from pytest_dsv4.contracts.roundtrip.cases import RoundtripCase
from pytest_dsv4.contracts.store import limits as storing
from pytest_dsv4.contracts.store.strategies import ordinary_case
from pytest_dsv4.core.clauses import Scope

_CPU_TOKENS, _GPU_TOKENS = (2, 3), (2, 17, 64, 131)


def _formats(scope: Scope) -> list[FormatName]:
    store, gather = scope.target.stages
    return [name for name in storing.formats_of(store) if name in gathering.formats_of(gather)]


def _page_sizes(scope: Scope) -> list[int]:
    """A request of one page must fit."""
    store, gather = scope.target.stages
    limits = gathering.limits_of(gather)
    sizes = {*storing.limits_of(store).page_sizes} & {*limits.page_sizes}
    return sorted(
        size for size in sizes if size * min(3, limits.max_rows) > 1 and size <= limits.max_length
    )


def stages_fit(scope: Scope) -> str | None:
    fit = _formats(scope) and _page_sizes(scope)
    return None if fit else "the store and the gather share no format, or no page size"


def trips(scope: Scope) -> st.SearchStrategy[RoundtripCase]:
    def draw_case(drawing: Drawing) -> RoundtripCase:
        format, size = drawing.pick(*_formats(scope)), drawing.pick(*_page_sizes(scope))
        return _trip(
            scope,
            format,
            size,
            drawing.pick(*(_GPU_TOKENS if scope.on_gpu else _CPU_TOKENS)),
            drawing.below(256),
        )

    return drawn(draw_case)


def in_each_format(scope: Scope) -> Iterator[RoundtripCase]:
    return (_trip(scope, format, _page_sizes(scope)[0], 2, 0) for format in _formats(scope))


def _trip(scope: Scope, format: FormatName, size: int, tokens: int, seed: int) -> RoundtripCase:
    store, gather = scope.target.stages
    slots = size * min(3, gathering.limits_of(gather).max_rows)  # a page for each request
    tokens = min(tokens, slots - 1, storing.limits_of(store).max_rows)
    return RoundtripCase(
        ordinary_case(store, pools.dense_pool(store, format, size, slots), tokens, 2, seed),
        reading_all(pools.pool_for(gather, format, size, slots, gap=seed % 2), gather, seed),
    )
