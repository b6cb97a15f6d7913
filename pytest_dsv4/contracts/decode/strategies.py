"""Strategies for decode cases, within the limits of all three stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from hypothesis import strategies as st

from pytest_dsv4.contracts.attention import limits as attention_limits
from pytest_dsv4.contracts.attention import strategies as attention
from pytest_dsv4.contracts.attention.rows import full
from pytest_dsv4.contracts.decode.cases import DecodeCase
from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.metadata import batches
from pytest_dsv4.contracts.metadata.cases import Batch
from pytest_dsv4.contracts.metadata.strategies import Steps
from pytest_dsv4.contracts.pipeline.strategies import draw_batches, stage_of, two_requests_fit
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.contracts.topk import limits as topk_limits
from pytest_dsv4.contracts.topk.cases import Row
from pytest_dsv4.contracts.topk.layout import Layout, lay_out, most_rows
from pytest_dsv4.core.clauses import Need, Scope

_CPU_TOKENS, _GPU_TOKENS = 4, 48


def _shared_k(scope: Scope) -> list[int]:
    _, topk, attending = scope.target.stages
    return sorted({*topk_limits.limits_of(topk).k} & {*attention_limits.limits_of(attending).k})


def stages_fit(scope: Scope) -> str | None:
    _, topk, attending = scope.target.stages
    if not _shared_k(scope):
        return "top-k and attention share no k"
    if "page_table" in topk.keywords.requires:
        return "top-k requires a page table, and a decode step takes its positions as slots"
    return two_requests_fit(scope, attention_limits.limits_of(attending).max_rows)


def stage_claims(stage: str, keyword: str) -> Need:
    def need(scope: Scope) -> str | None:
        claimed = getattr(stage_of(scope, stage).keywords, keyword)
        return None if claimed else f"its {stage} stage does not claim {keyword}"

    return need


def emptying(engine: batches.Engine) -> list[Batch]:
    """A full batch, then the same with its last requests turned into padding."""
    whole = batches.filled(engine)

    def padded() -> Batch:
        batch = batches.padded(engine)
        live = sum(length > (engine.limits.pad_length or 0) for length in batch.lengths)
        return replace(batch, lengths=(*whole.lengths[:live], *batch.lengths[live:]))

    return [whole, *(padded() for _ in range(engine.pick(1, 2)))]


def eight_batches(engine: batches.Engine) -> list[Batch]:
    return [batches.filled(engine), *(batches.padded(engine) for _ in range(7))]


def steps_of(
    steps: Steps, least_slots: int = 2
) -> Callable[[Scope], st.SearchStrategy[DecodeCase]]:
    return lambda scope: drawn(lambda drawing: _draw_case(drawing, scope, steps, least_slots))


def _draw_case(drawing: Drawing, scope: Scope, steps: Steps, least_slots: int) -> DecodeCase:
    producing, selecting, attending = (replace(scope, target=t) for t in scope.target.stages)
    limits = attention_limits.limits_of(attending.target)
    k = drawing.pick(*_shared_k(scope)[: None if scope.on_gpu else 1])
    longest = min(2 * k, 4096) if scope.on_gpu else k + k // 2
    most = min(most_rows(selecting), limits.max_rows)
    metadata = draw_batches(
        drawing,
        producing,
        steps,
        most,
        _GPU_TOKENS if scope.on_gpu else _CPU_TOKENS,
        (longest,),
        least_slots,
        drawing.pick(255, 255, 1),
    )
    tokens = metadata.steps[0].num_tokens
    topk = lay_out(selecting, k, [[Row(longest)] * tokens], Layout(seed=drawing.pick(0, 1, 2, 3)))
    case = attention.Batches(full, full).draw_case(drawing, attending, k)
    slots = round_up(max(longest, case.slots), case.page_size or 1)
    return DecodeCase(metadata, topk, replace(case, tokens=tokens, slots=slots, junk="none"))
