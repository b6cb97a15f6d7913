"""Sparse attention.

Each head of each token attends to the cache slots that the token's row of `indices` names. A slot
is both key and value. Entries of -1, and those past `lengths`, name nothing.
"""

import math

from pytest_dsv4.contracts.attention.cases import SLOT_BYTES, WIDTH, AttentionCase
from pytest_dsv4.contracts.attention.limits import AttentionKeywords, refusal
from pytest_dsv4.contracts.kernel import Kernel, Reads, Returns

KERNEL = Kernel(
    "attention",
    AttentionCase,
    {
        "q": Reads(
            f"tokens given_heads {WIDTH}",
            "bfloat16",
            448,
            strides=lambda case: ((case.given_heads + 48 * case.strided) * WIDTH, 0),
        ),
        "indices": Reads("tokens k", "int32", strides=lambda case: (case.k + 64 * case.strided, 0)),
        "kv": Reads(
            f"slots {WIDTH}",
            "bfloat16",
            lambda case: math.nan if case.junk == "nan" else 448,
            when=lambda case: not case.page_size,
        ),
        "paged_kv": Reads(
            f"pages page_size 1 {SLOT_BYTES}",
            "uint8",
            lambda case: 0xFF if case.junk == "nan" else 0x7E,
            strides=lambda case: (case.page_stride, 0),
            when=lambda case: case.page_size,
        ),
        "lengths": Reads("tokens", "int32", planned=True, when=lambda case: case.lengths),
        "sink": Reads("given_heads", "float32", 100, planned=True, when=lambda case: case.sink),
    },
    refusal,
    returns={"out": Returns(f"tokens given_heads {WIDTH}", "floats")},
    fixed={"scale": lambda case: case.scale},
    features=("lengths", "sink", "paged_kv"),
    keywords=AttentionKeywords,
    rows="tokens",
    row_inputs=("indices", "lengths"),
)
CONTRACT = KERNEL.contract()
