"""Pipelines with a fault in one stage or in both, each naming the stage that must be blamed."""

from __future__ import annotations

from pytest_dsv4.contracts.metadata import controls as metadata_controls
from pytest_dsv4.contracts.metadata import reference as reference
from pytest_dsv4.contracts.metadata import variants as metadata_variants
from pytest_dsv4.contracts.topk import controls as topk_controls
from pytest_dsv4.contracts.topk import variants as topk_variants
from pytest_dsv4.core.pipelines import Pipeline, chain
from pytest_dsv4.core.targets import Fault


def _control(name: str, producer: object, consumer: object, blamed: str) -> Pipeline:
    fault = Fault("pipeline.padded-replay", stage=f"controls/{blamed}")
    return chain((producer, consumer), f"controls/{name}", fault)


PIPELINES = [
    _control(
        "unclamped+unsigned",
        metadata_controls.native_unclamped,
        topk_controls.unsigned_length,
        "native-unclamped",
    ),
    _control(
        "unclamped+hangs",
        metadata_controls.uniform_unclamped,
        topk_controls.negative_length_hangs,
        "uniform-unclamped",
    ),
    _control(
        "varlen+takes-one",
        reference.varlen,
        topk_controls.empty_row_takes_one,
        "empty-row-takes-one",
    ),
    _control(
        "native+moving-plan",
        reference.native,
        topk_controls.PlanMovesItsBuffer,
        "plan-moves-its-buffer",
    ),
    chain(
        (metadata_variants.pads_with_one, topk_variants.torch_sort), "variants/pads-with-one+sort"
    ),
    chain(
        (metadata_variants.pads_with_one, topk_variants.Planned), "variants/pads-with-one+planned"
    ),
    chain((metadata_variants.BuiltOnTheHost, topk_variants.Planned), "variants/both-planned"),
    # The consumer's fault needs a negative length, which a right producer never gives it.
    chain((reference.uniform, topk_controls.unsigned_length), "variants/uniform+unsigned"),
]
