"""A layer case: batches of one shape, and a cache that one stage writes and another reads."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.pipeline.cases import contexts_of
from pytest_dsv4.contracts.slots.cases import SlotsCase
from pytest_dsv4.contracts.store.cases import KEY_WIDTH, StoreCase
from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.validation import require


def picked_from(case: AttentionCase) -> AttentionCase:
    return case.second if case.extra else case


@dataclass(frozen=True)
class LayerCase:
    """Of the last four stages, the first step gives all that no earlier stage does."""

    store: StoreCase
    """Its format decides who reads its cache: the indexer, or attention."""
    metadata: MetadataCase
    indexer: IndexerCase
    topk: TopkCase
    slots: SlotsCase
    attention: AttentionCase

    def __post_init__(self) -> None:
        steps, cache, keys = self.metadata.steps, picked_from(self.attention), self.indexer.pool
        require(len({batch.shape for batch in steps}) == 1, "steps must share a shape")
        require(len(self.store.steps) == len(steps), "the store needs a step for each batch")
        tokens = {self.indexer.tokens, self.topk.rows, self.slots.tokens, cache.tokens}
        agree = tokens == {steps[0].num_tokens} and self.topk.k == self.slots.k == cache.k
        require(agree, "the stages must agree on the tokens and on k")
        longest = max(1, *(context for step in contexts_of(self.metadata) for context in step))
        room = (
            *self.indexer.lengths(0),
            *map(self.topk.count, self.topk.steps[0]),
            self.slots.width * self.slots.page_size,
        )
        require(longest <= min(room), "each context must have its keys, scores and pages")
        require(not self.topk.page_size, "top-k must give positions, for the slots stage to map")
        mapped = (self.slots.first_page, self.slots.page_size, self.slots.window)
        fits = mapped == (0, cache.page_size, 0) and 0 < self.slots.pages <= cache.pages
        require(fits and not cache.first_slot, "the slots stage must map into attention's pages")
        require(cache.junk == "none", "any slot may be selected, so none may hold junk")
        require(self.indexer.values == "ordinary", "the indexer's values must be ordinary")
        pool, reader = self.store.pool, keys if self.stores_keys else cache
        read = reader and (reader.format, reader.page_size, reader.pages)
        same = read == (pool.format, pool.page_size, pool.pages) and not pool.first_page
        require(same, "the store and its reader must share a format and their pages")

    @property
    def stores_keys(self) -> bool:
        return self.store.width == KEY_WIDTH

    def picture(self) -> Picture:
        return self.metadata.picture()

    def describe(self) -> str:
        stages = ("store", "indexer", "topk", "slots", "attention")
        firsts = (f"{name}: {getattr(self, name).describe().splitlines()[0]}" for name in stages)
        return "\n".join((self.metadata.describe(), *firsts))
