"""The references of all six stages, as one layer."""

from pytest_dsv4.contracts.attention import reference as attention
from pytest_dsv4.contracts.indexer import reference as indexer
from pytest_dsv4.contracts.metadata import reference as metadata
from pytest_dsv4.contracts.slots import reference as slots
from pytest_dsv4.contracts.store import reference as store
from pytest_dsv4.contracts.topk import reference as topk
from pytest_dsv4.core.pipelines import pipeline

STAGES = {
    "store": store.store,
    "metadata": metadata.uniform,
    "indexer": indexer.Paged,
    "topk": topk.per_row,
    "slots": slots.list_slots,
    "attention": attention.two_caches,
}

layer = pipeline(*STAGES.values(), name="reference/layer")
