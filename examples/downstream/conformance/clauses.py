"""The pytest process imports this file too, so it stays clear of torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest_dsv4 as dsv4
from pytest_dsv4.strategies import like

if TYPE_CHECKING:
    from pytest_dsv4.testing import TopkTrial


def only_ours(scope: dsv4.Scope) -> str | None:
    ours = scope.target.name in ("top_k", "worst_first")
    return None if ours else "only tinyserve promises an order"


@dsv4.clause("topk.best-first", "claimed", cases=like("topk.exact-set"), needs=[only_ours])
def best_first(topk: TopkTrial) -> None:
    """The first pick of a row is its best score, which tinyserve's prefetcher relies on."""
    for selection in topk.eager():
        selection.expect_exact()
        for row, count in enumerate(selection.counts.tolist()):
            scores = selection.scores[row, :count]
            if count and scores[selection.out[row, 0]] != scores.max():
                raise dsv4.Violation("wrong", f"row {row}: the best score is not first", "order")
