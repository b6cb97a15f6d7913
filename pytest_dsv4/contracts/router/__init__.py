"""The MoE router.

Each row takes the `top_k` experts with the largest `sqrt(softplus(logit)) + bias`. Their weights
are the scores without the bias, over their sum, times `scale`. With a hash table, a row takes the
experts that the table lists for its token instead. Shared experts follow in columns of their own.
"""

from pytest_dsv4.contracts.kernel import POISON, Form, Kernel, Reads, Returns, Writes
from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.limits import RouterKeywords, refusal
from pytest_dsv4.contracts.router.shapes import shapes_of

_WOULD_WIN = 2.0**100
_FAR_EXPERT = 2**30  # to load its logit faults, which shows a read just outside the table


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
            "rows columns",
            "int32",
            POISON,
            strides=lambda case: (case.strides.packed, 0),
            when=lambda case: case.packed,
        ),
        "token_ids": Reads(
            "rows", lambda case: case.index_dtype, planned=True, when=lambda case: case.vocabulary
        ),
        "hash_table": Reads(
            "vocabulary top_k",
            lambda case: case.index_types[1],
            lambda case: _FAR_EXPERT if case.padding_tokens else 0,
            planned=True,
            when=lambda case: case.vocabulary,
        ),
    },
    refusal,
    returns={
        "weights": Returns("rows columns", "floats", form=Form(lambda _: ("float32",))),
        "ids": Returns("rows columns", "integers", form=Form(lambda keywords: keywords.id_dtypes)),
    },
    fixed={
        "top_k": lambda case: case.top_k,
        "scale": lambda case: case.scale,
        "shared_experts": lambda case: case.shared_experts,
    },
    stepwise={"pdl": lambda case, step: None},  # unless a clause chooses
    features=("live_rows", "packed", "pdl", "hash_table", "shared_experts"),
    later=("token_ids", "hash_table", "shared_experts"),
    aliases={"input_ids": "token_ids"},
    keywords=RouterKeywords,
    shapes_of=shapes_of,
    row_inputs=("logits",),
)
CONTRACT = KERNEL.contract()
