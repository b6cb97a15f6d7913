"""A pipeline case: decode batches of one shape, and the scores that their tokens select from."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.metadata.tokens import tokens_of
from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.validation import require


@dataclass(frozen=True)
class PipelineCase:
    metadata: MetadataCase
    topk: TopkCase

    def __post_init__(self) -> None:
        require(
            len({batch.shape for batch in self.metadata.steps}) == 1, "steps must share a shape"
        )
        lengths = [[row.length for row in step] for step in self.topk.steps]
        require(lengths == contexts_of(self.metadata), "the rows must be the tokens' contexts")

    def picture(self) -> Picture:
        return self.metadata.picture()

    def describe(self) -> str:
        return f"{self.metadata.describe()}\nthen top-k: {self.topk.describe().splitlines()[0]}"


def contexts_of(case: MetadataCase) -> list[list[int]]:
    return [[t.context for t in tokens_of(batch, case.compress_ratio)] for batch in case.steps]
