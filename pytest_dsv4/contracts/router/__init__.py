"""The MoE router.

Each row takes the `top_k` experts with the largest `sqrt(softplus(logit)) + bias`. Their weights
are the scores without the bias, over their sum, times `scale`.
"""

from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.limits import RouterKeywords, refusal
from pytest_dsv4.core.contracts import Contract

CONTRACT = Contract(
    name="router",
    inputs=("logits", "bias", "top_k", "scale", "live_rows", "packed", "pdl", "device"),
    fixed_inputs=("top_k", "scale", "device"),
    features=("live_rows", "packed", "pdl"),
    keywords=RouterKeywords,
    case=RouterCase,
    trial="pytest_dsv4.contracts.router.trial:RouterTrial",
    refusal=refusal,
    buffers="pytest_dsv4.contracts.router.tensors:Buffers",
)
