"""The MoE router.

Each row takes the `top_k` experts with the largest `sqrt(softplus(logit)) + bias`. Their weights
are the scores without the bias, over their sum, times `scale`. With a hash table, a row takes the
experts that the table lists for its token instead.
"""

from pytest_dsv4.contracts.kernel import POISON, Form, Kernel, Reads, Returns, Writes
from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.limits import RouterKeywords, refusal
from pytest_dsv4.contracts.router.shapes import shapes_of

_WOULD_WIN = 2.0**100


def _index_dtype(case: RouterCase) -> str:
    return case.index_dtype


KERNEL = Kernel(
    "router",
    RouterCase,
    {
        "logits": Reads(
            "rows experts",
            lambda case: case.dtype,
            _WOULD_WIN,
            strides=lambda case: case.logit_strides,
        ),
        "bias": Reads(
            "experts",
            lambda case: case.bias_dtype,
            _WOULD_WIN,
            strides=lambda case: (case.strides.bias, 0),
            planned=lambda keywords: not keywords.produced_bias,
        ),
        "live_rows": Reads("", "int32", planned=True, when=lambda case: case.padded),
        "packed": Writes(
            "rows top_k",
            "int32",
            POISON,
            strides=lambda case: (case.strides.packed, 0),
            when=lambda case: case.packed,
        ),
        "token_ids": Reads("rows", _index_dtype, planned=True, when=lambda case: case.vocabulary),
        "hash_table": Reads(
            "vocabulary top_k", _index_dtype, planned=True, when=lambda case: case.vocabulary
        ),
    },
    refusal,
    returns={
        "weights": Returns("rows top_k", "floats", form=Form(lambda _: ("float32",))),
        "ids": Returns("rows top_k", "integers", form=Form(lambda keywords: keywords.id_dtypes)),
    },
    fixed={"top_k": lambda case: case.top_k, "scale": lambda case: case.scale},
    stepwise={"pdl": lambda case, step: None},  # unless a clause chooses
    features=("live_rows", "packed", "pdl", "hash_table"),
    later=("token_ids", "hash_table"),
    keywords=RouterKeywords,
    shapes_of=shapes_of,
    row_inputs=("logits",),
)
CONTRACT = KERNEL.contract()
