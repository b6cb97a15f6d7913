"""The gather of a prefill.

Each request's tokens are found through its row of `block_table`, and decoded in order into its
rows of `out`. With `gather_lengths`, only its last tokens are.
"""

import math

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.gather.cases import GatherCase
from pytest_dsv4.contracts.gather.limits import GatherKeywords, refusal, shapes_of
from pytest_dsv4.contracts.kernel import Kernel, Reads, Writes

KERNEL = Kernel(
    "gather",
    GatherCase,
    {
        "cache": pools.cache(Reads, lambda case: case.pool),
        "block_table": Reads(
            "requests table_width",
            "int32",
            lambda case: case.pool.first_page,
            strides=lambda case: (case.table_width + case.table_gap, 0),
            planned=True,
        ),
        "lengths": Reads("requests", "int32", 1, planned=True),
        "gather_lengths": Reads(
            "requests", "int32", 1, planned=True, when=lambda case: case.gather_lengths
        ),
        "out": Writes(
            "requests rows pool.layout.width",
            lambda case: case.dtype,
            math.nan,
            strides=lambda case: (case.out_stride, 0),
            far_apart=True,
        ),
    },
    refusal,
    fixed={"format": lambda case: case.pool.format, "offset": lambda case: case.offset},
    features=("gather_lengths", "offset", "format"),
    keywords=GatherKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {"page_sizes": (case.pool.page_size,)},
    rows="requests",
    exact=True,
)
CONTRACT = KERNEL.contract()
