"""Layers with a fault in one stage, each naming the stage that must be blamed."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.attention import controls as attention
from pytest_dsv4.contracts.attention import variants as attention_variants
from pytest_dsv4.contracts.indexer import controls as indexer
from pytest_dsv4.contracts.indexer import variants as indexer_variants
from pytest_dsv4.contracts.layer.reference import STAGES
from pytest_dsv4.contracts.metadata import controls as metadata
from pytest_dsv4.contracts.metadata import variants as metadata_variants
from pytest_dsv4.contracts.mutants import chain_control
from pytest_dsv4.contracts.slots import controls as slots
from pytest_dsv4.contracts.slots import variants as slots_variants
from pytest_dsv4.contracts.store import controls as store
from pytest_dsv4.contracts.store import variants as store_variants
from pytest_dsv4.contracts.topk import controls as topk
from pytest_dsv4.contracts.topk import variants as topk_variants
from pytest_dsv4.core.declaring import declared, target
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.pipelines import Pipeline, chain
from pytest_dsv4.harness.run import accelerator

_QUICK = {"indexer": indexer_variants.ScalesFirst, "slots": slots_variants.in_torch}
"""Right, and in torch, which on a CPU is many times quicker than the references."""


def _control(
    name: str, faulty: object, clause: str = "padded-replay", kind: Kind = "wrong"
) -> Pipeline:
    stages = {**STAGES, **_QUICK, declared(faulty).contract: faulty}
    return chain_control(f"layer-{name}", f"layer.{clause}", list(stages.values()), faulty, kind)


# These two are only ever stages: no clause of the indexer alone would be the one to catch them.


def _keeps_its_keys() -> object:
    @target("indexer", name="keeps-its-keys")
    class KeepsItsKeys(indexer.OnPages):
        """The graph goes on reading the cache as it was before the capture."""

        def score(self, given: indexer.Given) -> Tensor:
            if not accelerator.is_capturing():
                self._keys = given.paged_keys.clone()
            return given._replace(paged_keys=self._keys).in_torch()

    return KeepsItsKeys


def _rarely_unstable() -> object:
    @target("indexer", name="other-order-now-and-then", repeatable=True)
    class OtherOrderNowAndThen(indexer.OnPages):
        """Once in 300 launches, counted on the device, as a rare race might."""

        def __init__(self, device: torch.device) -> None:
            self._launches = torch.zeros((), dtype=torch.int64, device=device)

        def score(self, given: indexer.Given) -> Tensor:
            return given.heads_turned((self._launches.add_(1) % 300 == 0).long())

    return OtherOrderNowAndThen


def _stores_keys() -> object:
    @target("store", name="stores-keys", formats="indexer-fp8")
    def stores_keys(values: Tensor, slots: Tensor, cache: Tensor) -> None:
        STAGES["store"](values, slots, cache, "indexer-fp8")  # type: ignore[operator]

    return stores_keys


def _misses_new_keys() -> Pipeline:
    stages = {**STAGES, "store": _stores_keys(), "indexer": (faulty := _keeps_its_keys())}
    name = "layer-misses-new-keys"
    return chain_control(name, "layer.padded-replay", list(stages.values()), faulty)


LAYERS = [
    _control("coarse-scale", store.scale_a_step_too_large),
    _control("unclamped", metadata.uniform_unclamped),
    _misses_new_keys(),
    _control("takes-one", topk.empty_row_takes_one),
    _control("maps-minus-one", slots.minus_one_is_mapped),
    _control("empty-row-nan", attention.empty_row_gives_nan),
    _control("rarely-unstable", _rarely_unstable(), "thousand-replays", "unstable"),
    chain(
        (
            store_variants.ties_to_zero,
            metadata_variants.pads_with_one,
            indexer_variants.ScalesFirst,
            topk_variants.Planned,
            slots_variants.in_torch,
            attention_variants.keys_backwards,
        ),
        "variants/odd-layer",
    ),
]
