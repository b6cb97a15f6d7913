"""Two whole decode steps."""

from pytest_dsv4.contracts.attention import reference as attention
from pytest_dsv4.contracts.metadata import reference as metadata
from pytest_dsv4.contracts.topk import reference as topk
from pytest_dsv4.core.pipelines import pipeline

STEPS = [
    pipeline(metadata.uniform, topk.per_row, attention.dense, name="reference/step"),
    pipeline(metadata.varlen, topk.persistent, attention.paged, name="reference/paged-step"),
]
