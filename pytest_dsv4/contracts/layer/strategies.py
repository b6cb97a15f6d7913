"""Strategies for layer cases, within the limits of all six stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from hypothesis import strategies as st

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.attention import layout
from pytest_dsv4.contracts.attention import limits as attending
from pytest_dsv4.contracts.attention.cases import AttentionCase, ExtraCache
from pytest_dsv4.contracts.attention.cases import Row as Keys
from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.formats import AttentionFormat, FormatName
from pytest_dsv4.contracts.indexer import limits as scoring
from pytest_dsv4.contracts.indexer.strategies import chained
from pytest_dsv4.contracts.kernel import KernelKeywords
from pytest_dsv4.contracts.layer.cases import LayerCase
from pytest_dsv4.contracts.metadata.strategies import Steps
from pytest_dsv4.contracts.pipeline.strategies import draw_batches, two_requests_fit
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.contracts.slots import limits as mapping
from pytest_dsv4.contracts.slots.cases import Request, indices_only
from pytest_dsv4.contracts.store import limits as storing
from pytest_dsv4.contracts.store.strategies import ordinary_case
from pytest_dsv4.contracts.topk import limits as selecting
from pytest_dsv4.contracts.topk.cases import Row
from pytest_dsv4.contracts.topk.layout import Layout, lay_out, most_rows
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target

_CPU_TOKENS, _GPU_TOKENS = 4, 48

Pages = tuple[FormatName, int]
"""A format, and a page size."""


class Stages(NamedTuple):
    store: Target
    metadata: Target
    indexer: Target
    topk: Target
    slots: Target
    attention: Target

    @property
    def most_tokens(self) -> int:
        return min(KernelKeywords.of(stage).max_rows for stage in (self.store, *self[2:]))


class Picked(NamedTuple):
    """A cache of attention's that the picks can name."""

    format: AttentionFormat
    page_size: int
    k: int
    beside: AttentionFormat | None
    """The window's format, if this is the extra cache."""


def _picked(scope: Scope) -> Iterator[Picked]:
    """Beside a window where attention takes two caches, as in the model."""
    stages = Stages(*scope.target.stages)
    target, mapper = stages.attention, mapping.limits_of(stages.slots)
    limits, windows = attending.limits_of(target), attending.formats_of(target)
    two = attending.two_caches(replace(scope, target=target)) is None
    widths = sorted({*limits.widths(two)} & {*selecting.limits_of(stages.topk).k} & {*mapper.k})
    for beside in windows if two else (None,):
        for format in attending.formats_of(target, beside):
            for size in (size for size in limits.pages(two) if size in mapper.page_sizes):
                for k in widths[: None if scope.on_gpu else 1]:
                    yield Picked(format, size, k, beside)


def _keys(stages: Stages) -> list[Pages]:
    sizes = scoring.limits_of(stages.indexer).page_sizes
    return [(format, size) for format in scoring.formats_of(stages.indexer) for size in sizes]


def _written(scope: Scope) -> list[list[Pages]]:
    """What the store shares with each stage that can read from it."""
    stages = Stages(*scope.target.stages)
    formats, sizes = storing.formats_of(stages.store), storing.limits_of(stages.store).page_sizes
    read = [(cache.format, cache.page_size) for cache in _picked(scope)], _keys(stages)
    shared = (
        [p for p in dict.fromkeys(each) if p[0] in formats and p[1] in sizes] for each in read
    )
    return list(filter(None, shared))


def stages_fit(scope: Scope) -> str | None:
    stages = Stages(*scope.target.stages)
    unfit = {
        "its indexer does not take paged_keys": "paged_keys"
        not in scoring.sources_of(stages.indexer),
        "its top-k requires a page table": "page_table" in stages.topk.keywords.requires,
        "its slots stage does not take indices alone": mapping.lists_all(stages.slots)
        or "indices" not in mapping.listings_of(stages.slots),
        "its attention does not take paged_kv": "paged_kv" not in stages.attention.features,
        "top-k, slots and attention share no k or no page size": not any(_picked(scope)),
        "no later stage reads a format and a page size that the store writes": not _written(scope),
    }
    reason = next((reason for reason, is_so in unfit.items() if is_so), None)
    return reason or two_requests_fit(scope, stages.most_tokens)


def steps_of(steps: Steps, least_slots: int = 2) -> Callable[[Scope], st.SearchStrategy[LayerCase]]:
    return lambda scope: drawn(lambda drawing: _draw_case(drawing, scope, steps, least_slots))


def _draw_case(drawing: Drawing, scope: Scope, steps: Steps, least_slots: int) -> LayerCase:
    stages, pick = Stages(*scope.target.stages), drawing.pick
    written = pick(*pick(*_written(scope)))
    caches, stores_keys = list(_picked(scope)), written in _keys(stages)
    cache = pick(*(each for each in caches if stores_keys or each[:2] == written))
    longest = min(2 * cache.k, 4096) if scope.on_gpu else cache.k + cache.k // 8
    longest = min(longest, scoring.limits_of(stages.indexer).max_length)
    topk = replace(scope, target=stages.topk)
    metadata = draw_batches(
        drawing,
        replace(scope, target=stages.metadata),
        steps,
        min(most_rows(topk), stages.most_tokens),
        _GPU_TOKENS if scope.on_gpu else _CPU_TOKENS,
        (longest,),
        least_slots,
        pick(255, 255, 1),
    )
    tokens, seed = metadata.steps[0].num_tokens, drawing.below(256)
    room = 2 * max(longest, cache.k)  # so that two tokens' pages differ
    keys = pools.pool_for(stages.indexer, *(written if stores_keys else pick(*_keys(stages))), room)
    attention = _attention_case(stages.attention, cache, tokens, room, seed)
    slots = indices_only(
        tokens, cache.k, longest, cache.page_size, units_for(room, cache.page_size), seed
    )
    ratio = min(mapping.limits_of(stages.slots).compress_ratios)
    requests = (Request(longest * ratio, copies=tokens),)
    return LayerCase(
        ordinary_case(
            stages.store,
            pools.dense_pool(stages.store, *written, room),
            tokens,
            len(metadata.steps),
            seed,
        ),
        metadata,
        chained(stages.indexer, tokens, longest, keys, seed=seed),
        lay_out(topk, cache.k, [[Row(longest)] * tokens], Layout()),
        replace(slots, compress_ratio=ratio, steps=(requests,)),
        attention,
    )


def _attention_case(
    target: Target, cache: Picked, tokens: int, slots: int, seed: int
) -> AttentionCase:
    def one(format: AttentionFormat, size: int, k: int, slots: int, lengths: str) -> dict[str, Any]:
        return {
            "k": k,
            "slots": round_up(slots, size),
            "steps": ((Keys(k, k),),),
            "page_size": size,
            "page_stride": layout.page_stride(target, format, size),
            "lengths": lengths in target.features,
            "format": format,
        }

    limits = attending.limits_of(target)
    fields = one(*cache[:3], slots, "extra_lengths" if cache.beside else "lengths")
    if cache.beside:
        window = one(
            cache.beside, limits.page_sizes[0], min(limits.k), 2 * min(limits.k), "lengths"
        )
        fields = {**window, "extra": ExtraCache(**fields)}
    sink = "sink" in target.features
    return AttentionCase(tokens, min(limits.heads), junk="none", sink=sink, seed=seed, **fields)
