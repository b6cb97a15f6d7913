"""Each metadata path feeding a top-k kernel."""

from pytest_dsv4.contracts.metadata import reference as metadata
from pytest_dsv4.contracts.topk import reference as topk
from pytest_dsv4.core.pipelines import pipeline

PIPELINES = [
    pipeline(metadata.native, topk.persistent, name="reference/native+persistent"),
    pipeline(metadata.uniform, topk.per_row, name="reference/uniform+per-row"),
    pipeline(metadata.varlen, topk.persistent, name="reference/varlen+persistent"),
]
