"""A whole decode step in one graph: metadata, then top-k, then attention.

The positions that top-k selects are attention's slots. The verdict blames the stage that broke its
contract first.
"""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING

from pytest_dsv4.contracts.decode.strategies import (
    eight_batches,
    emptying,
    stage_claims,
    stages_fit,
    steps_of,
)
from pytest_dsv4.contracts.metadata.tokens import tokens_of
from pytest_dsv4.contracts.pipeline.strategies import CHANGING_PADDING
from pytest_dsv4.contracts.standard import in_a_graph, rule
from pytest_dsv4.core.clauses import clause, gpu, graphs

if TYPE_CHECKING:
    from pytest_dsv4.contracts.chain_trial import ChainTrial, Replay

REPEATABLE = [stage_claims("topk", "repeatable"), stage_claims("attention", "repeatable")]


padded_replay = rule(
    "decode.padded-replay",
    "required",
    """Each stage is right on every padded batch, so padding moves no live output past its bound.

    Sent by vLLM's `GPUModelRunner.execute_model`, in a decode graph.
    """,
    run=in_a_graph,
    cases=steps_of(CHANGING_PADDING),
    needs=[graphs, stages_fit],
    weight=0.25,
)


@clause(
    "decode.padding-changes-nothing",
    "claimed",
    cases=steps_of(emptying),
    needs=[*REPEATABLE, stage_claims("attention", "independent_rows"), graphs, stages_fit],
    weight=0.25,
)
def padding_changes_nothing(decode: ChainTrial) -> None:
    """When other requests turn into padding, a live request's output keeps every bit."""
    full: Replay | None = None
    for replay in decode.replayed():
        replay.expect_right()
        full = full or replay
        now, before = (tokens_of(decode.case.metadata.steps[r.step], 1) for r in (replay, full))
        live = next((i for i, token in enumerate(now) if token != before[i]), len(now))
        replay.expect_same_bits(full, "with no padding in the batch", slice(live))


@clause(
    "decode.thousand-replays",
    "claimed",
    cases=steps_of(eight_batches, least_slots=4),
    needs=[*REPEATABLE, gpu, graphs, stages_fit],
    weight=0.005,
)
def thousand_replays(decode: ChainTrial) -> None:
    """Over 1,000 replays of changing padded batches, each batch gives the same bits every time."""
    first: dict[int, Replay] = {}
    for replay in decode.replayed(zlib.crc32(b"%d" % n) % len(decode.steps) for n in range(1000)):
        if replay.step not in first:
            replay.expect_right()
        replay.expect_same_bits(
            first.setdefault(replay.step, replay), "on this step's first replay"
        )
