"""Decode steps with a fault in one stage, each naming the stage that must be blamed."""

from __future__ import annotations

from pytest_dsv4.controls.attention import masking, ordering
from pytest_dsv4.controls.attention import variants as attention_variants
from pytest_dsv4.controls.metadata import arithmetic
from pytest_dsv4.controls.metadata import variants as metadata_variants
from pytest_dsv4.controls.topk import lengths
from pytest_dsv4.controls.topk import variants as topk_variants
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.pipelines import Pipeline, chain
from pytest_dsv4.core.targets import Fault, declared, target
from pytest_dsv4.reference.attention import targets as attention
from pytest_dsv4.reference.metadata import targets as metadata
from pytest_dsv4.reference.topk import targets as topk


def _control(name: str, stage: int, faulty: object, clause: str, kind: Kind = "wrong") -> Pipeline:
    stages: list[object] = [metadata.uniform, topk.per_row, attention.dense]
    stages[stage] = faulty
    blamed = declared(faulty)
    return chain(stages, f"controls/{name}", Fault(f"decode.{clause}", (kind,), blamed.name))


def _rarely_unstable() -> object:
    """No clause of attention alone runs long enough to catch it, so it is only ever a stage."""
    return target("attention", name="other-order-now-and-then", repeatable=True)(
        type("Stage", (ordering.OtherOrderNowAndThen,), {})
    )


STEPS = [
    _control("step-unclamped", 0, arithmetic.uniform_unclamped, "padded-replay"),
    _control("step-takes-one", 1, lengths.empty_row_takes_one, "padded-replay"),
    _control("step-empty-row-nan", 2, masking.empty_row_gives_nan, "padded-replay"),
    _control(
        "step-follows-the-batch",
        2,
        ordering.order_follows_the_batch,
        "padding-changes-nothing",
        "unstable",
    ),
    _control("step-rarely-unstable", 2, _rarely_unstable(), "thousand-replays", "unstable"),
    chain(
        (metadata_variants.pads_with_one, topk_variants.Planned, attention_variants.keys_backwards),
        "variants/odd-step",
    ),
]
