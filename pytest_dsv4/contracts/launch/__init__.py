"""How a router is launched on each architecture: with programmatic dependent launch, or without."""

from pytest_dsv4.contracts.launch.cases import LaunchCase
from pytest_dsv4.contracts.launch.limits import LaunchKeywords, refusal, shapes_of
from pytest_dsv4.core.contracts import Contract

_INPUTS = ("arch", "rows", "experts", "top_k", "scoring", "logits", "bias", "device")

CONTRACT = Contract(
    name="launch",
    inputs=_INPUTS,
    fixed_inputs=_INPUTS,
    keywords=LaunchKeywords,
    case=LaunchCase,
    trial="pytest_dsv4.contracts.launch.trial:LaunchTrial",
    refusal=refusal,
    shapes_of=shapes_of,
)
