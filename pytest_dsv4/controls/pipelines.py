"""Pipelines with a fault in one stage or in both, each naming the stage that must be blamed."""

from __future__ import annotations

from pytest_dsv4.controls.metadata import arithmetic
from pytest_dsv4.controls.metadata import variants as metadata_variants
from pytest_dsv4.controls.topk import lengths, streams
from pytest_dsv4.controls.topk import variants as topk_variants
from pytest_dsv4.core.pipelines import Pipeline, chain
from pytest_dsv4.core.targets import Fault
from pytest_dsv4.reference.metadata import targets as reference


def _control(name: str, producer: object, consumer: object, blamed: str) -> Pipeline:
    fault = Fault("pipeline.padded-replay", stage=f"controls/{blamed}")
    return chain((producer, consumer), f"controls/{name}", fault)


PIPELINES = [
    _control(
        "unclamped+unsigned",
        arithmetic.native_unclamped,
        lengths.unsigned_length,
        "native-unclamped",
    ),
    _control(
        "unclamped+hangs",
        arithmetic.uniform_unclamped,
        lengths.negative_length_hangs,
        "uniform-unclamped",
    ),
    _control(
        "varlen+takes-one", reference.varlen, lengths.empty_row_takes_one, "empty-row-takes-one"
    ),
    _control(
        "native+moving-plan", reference.native, streams.PlanMovesItsBuffer, "plan-moves-its-buffer"
    ),
    chain(
        (metadata_variants.pads_with_one, topk_variants.torch_sort), "variants/pads-with-one+sort"
    ),
    chain(
        (metadata_variants.pads_with_one, topk_variants.Planned), "variants/pads-with-one+planned"
    ),
    chain((metadata_variants.BuiltOnTheHost, topk_variants.Planned), "variants/both-planned"),
    # The consumer's fault needs a negative length, which a right producer never gives it.
    chain((reference.uniform, lengths.unsigned_length), "variants/uniform+unsigned"),
]
