"""Pipelines with a fault in one stage or in both, each naming the stage that must be blamed."""

from __future__ import annotations

from pytest_dsv4.contracts.metadata import controls as metadata
from pytest_dsv4.contracts.metadata import reference as reference
from pytest_dsv4.contracts.metadata import variants as metadata_variants
from pytest_dsv4.contracts.mutants import chain_control
from pytest_dsv4.contracts.topk import controls as topk
from pytest_dsv4.contracts.topk import variants as topk_variants
from pytest_dsv4.core.pipelines import Pipeline, chain


def _control(name: str, *stages: object, blames: int) -> Pipeline:
    return chain_control(name, "pipeline.padded-replay", stages, stages[blames])


PIPELINES = [
    _control("unclamped+unsigned", metadata.native_unclamped, topk.unsigned_length, blames=0),
    _control("unclamped+hangs", metadata.uniform_unclamped, topk.negative_length_hangs, blames=0),
    _control("varlen+takes-one", reference.varlen, topk.empty_row_takes_one, blames=1),
    _control("native+moving-plan", reference.native, topk.PlanMovesItsBuffer, blames=1),
    chain(
        (metadata_variants.pads_with_one, topk_variants.torch_sort), "variants/pads-with-one+sort"
    ),
    chain(
        (metadata_variants.pads_with_one, topk_variants.Planned), "variants/pads-with-one+planned"
    ),
    chain((metadata_variants.BuiltOnTheHost, topk_variants.Planned), "variants/both-planned"),
    # The consumer's fault needs a negative length, which a right producer never gives it.
    chain((reference.uniform, topk.unsigned_length), "variants/uniform+unsigned"),
]
