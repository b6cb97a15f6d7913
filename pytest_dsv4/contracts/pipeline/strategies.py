"""Strategies for pipeline cases, within the limits of both stages."""

from __future__ import annotations

from dataclasses import replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.metadata import batches
from pytest_dsv4.contracts.metadata import limits as metadata_limits
from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.metadata.strategies import Decodes, Steps, then
from pytest_dsv4.contracts.pipeline.cases import PipelineCase, contexts_of
from pytest_dsv4.contracts.topk import limits as topk_limits
from pytest_dsv4.contracts.topk.cases import MAX_RECIPES, Row
from pytest_dsv4.contracts.topk.layout import Layout, lay_out, most_rows, most_width
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target

_CPU_TOKENS, _GPU_TOKENS = 16, MAX_RECIPES

CHANGING_PADDING = then(batches.filled, batches.padded, batches.padded, batches.filled)


def stage_of(scope: Scope, contract: str) -> Target:
    return next(stage for stage in scope.target.stages if stage.contract == contract)


def two_requests_fit(scope: Scope, most: int = MAX_RECIPES) -> str | None:
    producer, consumer = (stage_of(scope, name) for name in ("metadata", "topk"))
    most = min(most, most_rows(replace(scope, target=consumer)))
    if not topk_limits.limits_of(consumer).long_rows:
        return "its top-k declares long_rows=False"
    fits = 2 * min(metadata_limits.limits_of(producer).next_n) <= most
    return None if fits else "a stage takes too few rows for two requests"


def draw_batches(
    drawing: Drawing,
    scope: Scope,
    steps: Steps,
    most: int,
    wanted: int,
    longest: tuple[int, ...],
    least_slots: int = 2,
    shortest: int = 1,
) -> MetadataCase:
    """Batches of one shape: of no more than `most` tokens, and `wanted` where that can be."""
    depths = metadata_limits.limits_of(scope.target).next_n
    rows = min(most, max(wanted, 2 * min(depths)))
    least_slots = min(least_slots, rows // min(depths))
    # Drafts first: with one token a request, padding can do no harm.
    depths = tuple(
        sorted((n for n in depths if least_slots * n <= rows), key=lambda n: (n == 1, n))
    )
    next_n = drawing.pick(*depths)
    slots = (least_slots, *(n for n in (3, 4, 8, 16, 33) if least_slots < n <= rows // next_n))
    decodes = Decodes(steps, shortest=shortest, longest=longest, slots=slots, cpu_slots=slots[:3])
    return decodes.draw_case(drawing, scope, next_n)


def padded_replays(scope: Scope) -> st.SearchStrategy[PipelineCase]:
    return drawn(lambda drawing: _draw_case(drawing, scope))


def _draw_case(drawing: Drawing, scope: Scope) -> PipelineCase:
    producer, consumer = (replace(scope, target=stage) for stage in scope.target.stages)
    widest = min(most_width(consumer), 262144 if scope.on_gpu else 5000)
    sizes = (
        most_rows(consumer),
        _GPU_TOKENS if scope.on_gpu else _CPU_TOKENS,
        (min(5000, widest), widest),
    )
    metadata = draw_batches(drawing, producer, CHANGING_PADDING, *sizes)
    k = drawing.pick(*sorted(topk_limits.limits_of(consumer.target).k))
    steps = [[Row(context) for context in step] for step in contexts_of(metadata)]
    layout = Layout(min_width=4096, seed=drawing.pick(0, 1, 2, 3))
    return PipelineCase(metadata, lay_out(consumer, k, steps, layout))
