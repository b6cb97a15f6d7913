"""A whole decode step in one graph: metadata, then top-k, then attention."""

from pytest_dsv4.contracts.chain import Chain, Link
from pytest_dsv4.contracts.decode.cases import DecodeCase

CHAIN = Chain(
    "decode",
    DecodeCase,
    stages=("metadata", "topk", "attention"),
    links=(
        Link("metadata", "context_lens", "topk", "lengths"),
        Link("topk", "out", "attention", "indices"),
        Link("metadata", "context_lens", "attention", "lengths", lambda n, c: n.clamp(max=c.k)),
    ),
)
CONTRACT = CHAIN.contract()
