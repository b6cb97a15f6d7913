"""Each metadata path feeding a top-k kernel, and two whole decode steps."""

from pytest_dsv4.core.pipelines import pipeline
from pytest_dsv4.reference.attention import targets as attention
from pytest_dsv4.reference.metadata import targets as metadata
from pytest_dsv4.reference.topk import targets as topk

PIPELINES = [
    pipeline(metadata.native, topk.persistent, name="reference/native+persistent"),
    pipeline(metadata.uniform, topk.per_row, name="reference/uniform+per-row"),
    pipeline(metadata.varlen, topk.persistent, name="reference/varlen+persistent"),
    pipeline(metadata.uniform, topk.per_row, attention.dense, name="reference/step"),
    pipeline(metadata.varlen, topk.persistent, attention.paged, name="reference/paged-step"),
]
