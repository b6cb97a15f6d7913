"""A whole decode step in one graph: metadata, then top-k, then attention."""

from pytest_dsv4.contracts.decode.cases import DecodeCase, refusal
from pytest_dsv4.core.contracts import Contract
from pytest_dsv4.core.targets import Keywords

CONTRACT = Contract(
    name="decode",
    inputs=(),
    fixed_inputs=(),
    features=(),
    keywords=Keywords,
    case=DecodeCase,
    trial="pytest_dsv4.contracts.decode.trial:DecodeTrial",
    refusal=refusal,
    stages=("metadata", "topk", "attention"),
)
