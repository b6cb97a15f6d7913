"""A metadata target feeding a top-k target, inside one graph."""

from pytest_dsv4.contracts.pipeline.cases import PipelineCase, refusal
from pytest_dsv4.core.contracts import Contract
from pytest_dsv4.core.targets import Keywords

CONTRACT = Contract(
    name="pipeline",
    inputs=(),
    fixed_inputs=(),
    features=(),
    keywords=Keywords,
    case=PipelineCase,
    trial="pytest_dsv4.contracts.pipeline.trial:PipelineTrial",
    refusal=refusal,
    stages=("metadata", "topk"),
)
