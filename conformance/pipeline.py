"""A metadata target feeding a top-k target, inside one graph."""

from __future__ import annotations

from pytest_dsv4.contracts.pipeline.strategies import padded_replays, two_requests_fit
from pytest_dsv4.contracts.standard import in_a_graph, rule
from pytest_dsv4.core.clauses import graphs

padded_replay = rule(
    "pipeline.padded-replay",
    "required",
    """One graph of metadata, then top-k, is exact at both stages on every padded batch.

    The verdict blames the stage that broke its contract first.

    Sent by vLLM's `GPUModelRunner.execute_model`, in a decode graph.
    """,
    run=in_a_graph,
    cases=padded_replays,
    needs=[graphs, two_requests_fit],
)
