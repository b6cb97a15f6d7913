"""A decode case: batches of one shape, over one set of scores, queries and cache slots."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.pipeline.cases import contexts_of
from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.validation import require


@dataclass(frozen=True)
class DecodeCase:
    metadata: MetadataCase
    topk: TopkCase
    """Its first step gives the scores. The lengths come from the metadata."""
    attention: AttentionCase
    """Its first step gives the queries and the cache. The indices come from top-k."""

    def __post_init__(self) -> None:
        steps, topk, attention = self.metadata.steps, self.topk, self.attention
        require(len({batch.shape for batch in steps}) == 1, "steps must share a shape")
        require(
            (steps[0].num_tokens, topk.k) == (attention.tokens, attention.k)
            and topk.rows == attention.tokens,
            "the stages must agree on the tokens and on k",
        )
        longest = max(1, *(context for step in contexts_of(self.metadata) for context in step))
        room = min(attention.slots, *map(topk.count, topk.steps[0]))
        require(longest <= room, "each context must have its scores and its cache slots")
        require(attention.junk == "none", "any slot may be selected, so none may hold junk")
        require(not topk.page_size, "top-k must give positions, which here are the slots")

    def picture(self) -> Picture:
        return self.metadata.picture()

    def describe(self) -> str:
        topk, attention = (c.describe().splitlines()[0] for c in (self.topk, self.attention))
        return f"{self.metadata.describe()}\nthen top-k: {topk}\nthen attention: {attention}"
