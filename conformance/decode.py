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
from pytest_dsv4.contracts.pipeline.strategies import CHANGING_PADDING
from pytest_dsv4.core.clauses import clause, gpu, graphs

if TYPE_CHECKING:
    from pytest_dsv4.contracts.decode.trial import DecodeTrial, Replay

TOPK, ATTENTION = 1, 2
REPEATABLE = [stage_claims(TOPK, "repeatable"), stage_claims(ATTENTION, "repeatable")]


@clause(
    "decode.padded-replay",
    "required",
    cases=steps_of(CHANGING_PADDING),
    needs=[graphs, stages_fit],
    weight=0.25,
)
def padded_replay(decode: DecodeTrial) -> None:
    """Each stage is right on every padded batch, so padding moves no live output past its bound."""
    for replay in decode.replayed(decode.steps):
        decode.expect_right(replay)


@clause(
    "decode.padding-changes-nothing",
    "claimed",
    cases=steps_of(emptying),
    needs=[*REPEATABLE, stage_claims(ATTENTION, "independent_rows"), graphs, stages_fit],
    weight=0.25,
)
def padding_changes_nothing(decode: DecodeTrial) -> None:
    """When other requests turn into padding, a live request's output keeps every bit."""
    full: Replay | None = None
    for replay in decode.replayed(decode.steps):
        decode.expect_right(replay)
        full = full or replay
        decode.expect_live_tokens_unchanged(replay, full)


@clause(
    "decode.thousand-replays",
    "claimed",
    cases=steps_of(eight_batches, least_slots=4),
    needs=[*REPEATABLE, gpu, graphs, stages_fit],
    weight=0.005,
)
def thousand_replays(decode: DecodeTrial) -> None:
    """Over 1,000 replays of changing padded batches, each batch gives the same bits every time."""
    first: dict[int, Replay] = {}
    for replay in decode.replayed(zlib.crc32(b"%d" % n) % len(decode.steps) for n in range(1000)):
        if replay.step not in first:
            decode.expect_right(replay)
        decode.expect_same_bits(replay, first.setdefault(replay.step, replay))
