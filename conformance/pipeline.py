"""A metadata target feeding a top-k target, inside one graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.pipeline.strategies import padded_replays, two_requests_fit
from pytest_dsv4.core.clauses import clause, graphs

if TYPE_CHECKING:
    from pytest_dsv4.contracts.pipeline.trial import PipelineTrial


@clause(
    "pipeline.padded-replay", "required", cases=padded_replays, needs=[graphs, two_requests_fit]
)
def padded_replay(pipeline: PipelineTrial) -> None:
    """One graph of metadata, then top-k, is exact at both stages on every padded batch.

    The verdict blames the stage that broke its contract first.
    """
    pipeline.expect_both_right_in_one_graph()
