"""Sparse attention.

Each head of each token attends to the cache slots that the token's row of `indices` names. A slot
is both key and value. Entries of -1, and those past `lengths`, name nothing.
"""

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.attention.limits import AttentionKeywords, refusal
from pytest_dsv4.core.contracts import Contract

CONTRACT = Contract(
    name="attention",
    inputs=("q", "kv", "indices", "scale", "lengths", "sink", "paged_kv", "device"),
    fixed_inputs=("scale", "device"),
    features=("lengths", "sink", "paged_kv"),
    keywords=AttentionKeywords,
    case=AttentionCase,
    trial="pytest_dsv4.contracts.attention.trial:AttentionTrial",
    refusal=refusal,
    buffers="pytest_dsv4.contracts.attention.tensors:Buffers",
)
