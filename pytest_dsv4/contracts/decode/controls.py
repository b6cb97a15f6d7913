"""Decode steps with a fault in one stage, each naming the stage that must be blamed."""

from __future__ import annotations

from pytest_dsv4.contracts.attention import controls as attention_controls
from pytest_dsv4.contracts.attention import reference as attention
from pytest_dsv4.contracts.attention import variants as attention_variants
from pytest_dsv4.contracts.metadata import controls as metadata_controls
from pytest_dsv4.contracts.metadata import reference as metadata
from pytest_dsv4.contracts.metadata import variants as metadata_variants
from pytest_dsv4.contracts.mutants import chain_control
from pytest_dsv4.contracts.topk import controls as topk_controls
from pytest_dsv4.contracts.topk import reference as topk
from pytest_dsv4.contracts.topk import variants as topk_variants
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.pipelines import Pipeline, chain


def _control(name: str, stage: int, faulty: object, clause: str, kind: Kind = "wrong") -> Pipeline:
    stages: list[object] = [metadata.uniform, topk.per_row, attention.dense]
    stages[stage] = faulty
    return chain_control(name, f"decode.{clause}", stages, faulty, kind)


def _rarely_unstable() -> object:
    """No clause of attention alone runs long enough to catch it, so it is only ever a stage."""
    return target("attention", name="other-order-now-and-then", repeatable=True)(
        type("Stage", (attention_controls.OtherOrderNowAndThen,), {})
    )


STEPS = [
    _control("step-unclamped", 0, metadata_controls.uniform_unclamped, "padded-replay"),
    _control("step-takes-one", 1, topk_controls.empty_row_takes_one, "padded-replay"),
    _control("step-empty-row-nan", 2, attention_controls.empty_row_gives_nan, "padded-replay"),
    _control(
        "step-follows-the-batch",
        2,
        attention_controls.order_follows_the_batch,
        "padding-changes-nothing",
        "unstable",
    ),
    _control("step-rarely-unstable", 2, _rarely_unstable(), "thousand-replays", "unstable"),
    chain(
        (metadata_variants.pads_with_one, topk_variants.Planned, attention_variants.keys_backwards),
        "variants/odd-step",
    ),
]
