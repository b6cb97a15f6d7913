"""Sparse top-k.

Row i selects the k largest of its first `clamp(lengths[i], 0, min(stride, max_seq_len))` scores,
as distinct indices, then -1.
"""

from pytest_dsv4.contracts.kernel import POISON, Kernel, Reads, Scratch, Writes
from pytest_dsv4.contracts.topk.cases import JUNK, WORKSPACE_BYTES, TopkCase
from pytest_dsv4.contracts.topk.limits import TopkKeywords, refusal, shapes_of

KERNEL = Kernel(
    "topk",
    TopkCase,
    {
        "scores": Reads(
            "rows width",
            lambda case: case.dtype,
            lambda case: JUNK[case.junk],
            strides=lambda case: (case.stride, 0),
            far_apart=True,
        ),
        "out": Writes("rows k", "int32", POISON, or_returned=True),
        "lengths": Reads(
            lambda case: "requests next_n" if case.next_n else "rows", "int32", 1, planned=True
        ),
        "row_starts": Reads("rows", "int32", planned=True, when=lambda case: case.windows),
        "page_table": Reads("rows pages", "int32", planned=True, when=lambda case: case.page_size),
        "workspace": Scratch(str(WORKSPACE_BYTES), "uint8", on_request=True),
    },
    refusal,
    fixed={
        "k": lambda case: case.k,
        "max_seq_len": lambda case: case.max_seq_len,
        "page_size": lambda case: case.page_size or None,
        "next_n": lambda case: case.next_n or None,
    },
    features=("row_starts", "page_table", "workspace", "next_n"),
    later=("workspace", "next_n"),
    keywords=TopkKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {"k": (case.k,)},
    row_inputs=("scores", "lengths", "row_starts", "page_table"),
)
CONTRACT = KERNEL.contract()
