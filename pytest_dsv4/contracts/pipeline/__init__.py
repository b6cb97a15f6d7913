"""A metadata target feeding a top-k target, inside one graph."""

from pytest_dsv4.contracts.chain import Chain, Link
from pytest_dsv4.contracts.pipeline.cases import PipelineCase

CHAIN = Chain(
    "pipeline",
    PipelineCase,
    stages=("metadata", "topk"),
    links=(Link("metadata", "context_lens", "topk", "lengths"),),
)
CONTRACT = CHAIN.contract()
