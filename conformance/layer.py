"""A layer's decode step in one graph: store, metadata, indexer, top-k, slots, attention.

What the store writes is the cache of the stage that reads its format: the indexer, or attention.
Each stage is judged on what the earlier ones gave it, and the first that is wrong is blamed.
"""

from __future__ import annotations

from pytest_dsv4.conformance import decode
from pytest_dsv4.contracts.decode.strategies import eight_batches, stage_claims
from pytest_dsv4.contracts.layer.strategies import stages_fit, steps_of
from pytest_dsv4.contracts.pipeline.strategies import CHANGING_PADDING
from pytest_dsv4.contracts.standard import in_a_graph, rule
from pytest_dsv4.core.clauses import gpu, graphs

padded_replay = rule(
    "layer.padded-replay",
    "required",
    """Each stage is right on every padded batch, as the cache fills.

    Sent by vLLM's `GPUModelRunner.execute_model`, in a decode graph.
    """,
    run=in_a_graph,
    cases=steps_of(CHANGING_PADDING),
    needs=[graphs, stages_fit],
    weight=0.125,
)

thousand_replays = rule(
    "layer.thousand-replays",
    "claimed",
    "Over 1,000 replays of changing padded batches, each batch gives the same bits every time.",
    run=decode.thousand_replays.body,
    cases=steps_of(eight_batches, least_slots=4),
    needs=[
        *(stage_claims(stage, "repeatable") for stage in ("store", "indexer", "topk", "attention")),
        gpu,
        graphs,
        stages_fit,
    ],
    weight=0.005,
)
