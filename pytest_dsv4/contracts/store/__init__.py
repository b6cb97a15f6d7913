"""Writing tokens into a paged cache.

Each token's values, after an RMSNorm and RoPE if those are asked for, are quantised into the record
at its slot. A slot of -1 stores nothing, and no other byte changes.
"""

import math

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.kernel import Kernel, Reads, Updates
from pytest_dsv4.contracts.store.cases import StoreCase
from pytest_dsv4.contracts.store.limits import StoreKeywords, refusal, shapes_of

KERNEL = Kernel(
    "store",
    StoreCase,
    {
        "values": Reads(
            "rows width", "bfloat16", math.nan, strides=lambda case: (case.width + case.gap, 0)
        ),
        "slots": Reads("tokens", "int64", lambda case: case.pool.first_slot + 1, planned=True),
        "cache": pools.cache(Updates, lambda case: case.pool),
        "norm_weight": Reads(
            "width", "bfloat16", math.nan, when=lambda case: case.norm, constant=True
        ),
        "cos_sin": Reads(
            "angles 64",
            "float32",
            math.nan,
            when=lambda case: case.rope,
            rows_before=lambda case: case.first_position,
            constant=True,
        ),
        "positions": Reads(
            "rows",
            "int64",
            lambda case: case.first_position + case.ratio - 1,
            when=lambda case: case.rope,
            planned=True,
        ),
    },
    refusal,
    fixed={
        "format": lambda case: case.pool.format,
        "epsilon": lambda case: case.epsilon,
        "ratio": lambda case: case.ratio,
        "hadamard": lambda case: case.hadamard,
    },
    features=("norm_weight", "cos_sin", "hadamard"),
    keywords=StoreKeywords,
    shapes_of=shapes_of,
    rows="tokens",
    row_inputs=("values",),
)
CONTRACT = KERNEL.contract()
