"""A store feeding a gather, inside one graph."""

from pytest_dsv4.contracts.chain import Chain, Link
from pytest_dsv4.contracts.roundtrip.cases import RoundtripCase

CHAIN = Chain(
    "roundtrip",
    RoundtripCase,
    stages=("store", "gather"),
    links=(Link("store", "cache", "gather", "cache"),),
)
CONTRACT = CHAIN.contract()
