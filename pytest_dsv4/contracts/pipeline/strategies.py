"""Strategies for pipeline cases, within the limits of both stages."""

from __future__ import annotations

from dataclasses import replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import Drawing
from pytest_dsv4.contracts.metadata import batches
from pytest_dsv4.contracts.metadata import limits as metadata_limits
from pytest_dsv4.contracts.metadata.strategies import Decodes, then
from pytest_dsv4.contracts.pipeline.case import PipelineCase, contexts_of
from pytest_dsv4.contracts.topk import limits as topk_limits
from pytest_dsv4.contracts.topk.case import Row
from pytest_dsv4.contracts.topk.layout import Layout, lay_out, most_rows, most_width
from pytest_dsv4.core.clauses import Scope

_CPU_TOKENS = 16


def two_requests_fit(scope: Scope) -> str | None:
    producer, consumer = scope.target.stages
    fits = 2 * min(metadata_limits.limits_of(producer).next_n) <= most_rows(
        replace(scope, target=consumer)
    )
    return None if fits else "the top-k target takes too few rows for two requests"


def padded_replays(scope: Scope) -> st.SearchStrategy[PipelineCase]:
    return st.composite(lambda draw: _draw_case(Drawing(draw), scope))()


def _draw_case(drawing: Drawing, scope: Scope) -> PipelineCase:
    producer, consumer = (replace(scope, target=stage) for stage in scope.target.stages)
    on_gpu = scope.device == "cuda"
    rows = min(most_rows(consumer), 128 if on_gpu else _CPU_TOKENS)
    limits = metadata_limits.limits_of(producer.target)
    # Drafts first: with one token a request, padding can do no harm.
    depths = sorted((n for n in limits.next_n if 2 * n <= rows), key=lambda n: (n == 1, n))
    next_n = drawing.pick(*depths)
    slots = tuple(n for n in (2, 3, 4, 8, 16, 33) if n * next_n <= rows)
    widest = min(most_width(consumer), 262144 if on_gpu else 5000)
    decodes = Decodes(
        then(batches.filled, batches.padded, batches.padded, batches.filled),
        longest=(min(5000, widest), widest),
        slots=slots,
        cpu_slots=slots[:3],
    )
    metadata = decodes.draw_case(drawing, producer, next_n)
    k = drawing.pick(*sorted(topk_limits.limits_of(consumer.target).k))
    steps = [[Row(context) for context in step] for step in contexts_of(metadata)]
    layout = Layout(min_width=4096, seed=drawing.pick(0, 1, 2, 3))
    return PipelineCase(metadata, lay_out(consumer, k, steps, layout))
