"""Decode metadata.

Token j of a request of length L, drafts included, with q query tokens sees
`max(0, (L - q + j + 1) // compress_ratio)` entries. A token of no request sees none.
"""

from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.metadata.limits import MetadataKeywords, refusal
from pytest_dsv4.core.contracts import Contract

_FIXED = ("next_n", "max_requests", "max_tokens", "compress_ratio", "block_table_width", "device")

CONTRACT = Contract(
    name="metadata",
    inputs=(
        "seq_lens",
        "query_start_loc",
        "query_start_loc_cpu",
        "num_tokens",
        "max_query_len",
        "block_table",
        *_FIXED,
    ),
    fixed_inputs=_FIXED,
    features=("block_table", "compress_ratio", "max_query_len"),
    keywords=MetadataKeywords,
    case=MetadataCase,
    trial="pytest_dsv4.contracts.metadata.trial:MetadataTrial",
    refusal=refusal,
    buffers="pytest_dsv4.contracts.metadata.tensors:Buffers",
)
