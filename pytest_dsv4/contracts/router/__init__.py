"""The MoE router.

Each row takes the `top_k` experts with the largest `sqrt(softplus(logit)) + bias`. Their weights
are the scores without the bias, over their sum, times `scale`.
"""

from pytest_dsv4.contracts.kernel import POISON, Kernel, Reads, Returns, Writes
from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.limits import RouterKeywords, refusal

_WOULD_WIN = 2.0**100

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
    },
    refusal,
    returns={"weights": Returns("rows top_k", "floats"), "ids": Returns("rows top_k", "integers")},
    fixed={"top_k": lambda case: case.top_k, "scale": lambda case: case.scale},
    stepwise={"pdl": lambda case, step: None},  # unless a clause chooses
    features=("live_rows", "packed", "pdl"),
    keywords=RouterKeywords,
    row_inputs=("logits",),
)
CONTRACT = KERNEL.contract()
