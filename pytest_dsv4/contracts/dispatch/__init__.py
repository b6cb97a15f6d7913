"""The choice between FlashInfer's native SM120 decode kernel and the path padded to 64 heads."""

from pytest_dsv4.contracts.dispatch.cases import DispatchCase
from pytest_dsv4.contracts.dispatch.limits import DispatchKeywords, refusal, surroundings
from pytest_dsv4.core.contracts import Contract

CONTRACT = Contract(
    name="dispatch",
    inputs=("num_heads", "num_tokens", "topk", "force_padded"),
    features=("force_padded",),
    keywords=DispatchKeywords,
    case=DispatchCase,
    trial="pytest_dsv4.contracts.dispatch.trial:DispatchTrial",
    refusal=refusal,
    surroundings=surroundings,
)
