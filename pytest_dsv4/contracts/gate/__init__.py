"""The capability gate for adaptive verification.

It may start only if every backend takes query lengths from the device, and replays graphs on any
batch. Otherwise the gate raises `ValueError`.
"""

from pytest_dsv4.contracts.gate.cases import GateCase
from pytest_dsv4.contracts.gate.limits import GateKeywords, refusal
from pytest_dsv4.core.contracts import Contract

CONTRACT = Contract(
    name="gate",
    inputs=("enabled", "backends", "max_query_len"),
    keywords=GateKeywords,
    case=GateCase,
    trial="pytest_dsv4.contracts.gate.trial:GateTrial",
    refusal=refusal,
)
