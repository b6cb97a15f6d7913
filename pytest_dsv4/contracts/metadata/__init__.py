"""Decode metadata.

Token j of a request of length L, drafts included, with q query tokens sees
`max(0, (L - q + j + 1) // compress_ratio)` entries. A token of no request sees none.
"""

from dataclasses import replace

from pytest_dsv4.contracts.kernel import Form, Kernel, Reads, Returns
from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.metadata.limits import MetadataKeywords, refusal, shapes_of

_STALE_LENGTH = 77
_INT32 = Form(lambda _: ("int32",))


def _requests(case: MetadataCase, step: int) -> int:
    """As in an engine, the inputs are made once, and each step is a prefix of them."""
    return len(case.steps[step].lengths)


def _starts(case: MetadataCase, step: int) -> int:
    return _requests(case, step) + 1


KERNEL = Kernel(
    "metadata",
    MetadataCase,
    {
        "seq_lens": Reads("max_requests", "int32", _STALE_LENGTH, planned=True, in_use=_requests),
        "query_start_loc": Reads("max_starts", "int32", planned=True, in_use=_starts),
        "block_table": Reads(
            "max_requests table_width",
            "int32",
            strides=lambda case: (case.table_stride, 0),
            planned=True,
            when=lambda case: case.table_width,
            in_use=_requests,
        ),
        "query_start_loc_cpu": Reads(
            "max_starts", "int32", planned=True, on_host=True, in_use=_starts
        ),
    },
    refusal,
    returns={
        "context_lens": Returns(None, "integers", kept=True, form=_INT32),
        "table": Returns(
            None, "integers", optional=True, kept=True, form=replace(_INT32, rows_apart=True)
        ),
    },
    fixed={
        "next_n": lambda case: case.next_n,
        "max_requests": lambda case: case.max_requests,
        "max_tokens": lambda case: case.max_tokens,
        "compress_ratio": lambda case: case.compress_ratio,
        "block_table_width": lambda case: case.table_width,
        "block_size": lambda case: case.block_size,
    },
    stepwise={
        "num_tokens": lambda case, step: case.steps[step].num_tokens,
        "max_query_len": lambda case, step: case.steps[step].max_query_len,
    },
    features=("block_table", "compress_ratio", "max_query_len", "block_size"),
    later=("block_size",),
    keywords=MetadataKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {"compress_ratios": (case.compress_ratio,)},
    rows="tokens",
    exact=True,
)
CONTRACT = KERNEL.contract()
