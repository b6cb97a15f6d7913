"""Sparse top-k.

Row i selects the k largest of its first `clamp(lengths[i], 0, min(stride, max_seq_len))` scores,
as distinct indices, then -1.
"""

from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.contracts.topk.limits import TopkKeywords, refusal
from pytest_dsv4.core.contracts import Contract

CONTRACT = Contract(
    name="topk",
    inputs=(
        "scores",
        "lengths",
        "out",
        "k",
        "max_seq_len",
        "row_starts",
        "page_table",
        "page_size",
        "device",
    ),
    fixed_inputs=("k", "max_seq_len", "page_size", "device"),
    features=("row_starts", "page_table"),
    keywords=TopkKeywords,
    case=TopkCase,
    trial="pytest_dsv4.contracts.topk.trial:TopkTrial",
    refusal=refusal,
    buffers="pytest_dsv4.contracts.topk.tensors:Buffers",
)
