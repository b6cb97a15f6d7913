"""The compressor.

It pools each `ratio` tokens of a request into one entry, then applies RMSNorm and RoPE. A group can
span calls, so the target keeps a state, and a case is a history of batches.
"""

import math
from typing import Any

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.compress.cases import CompressCase
from pytest_dsv4.contracts.compress.limits import CompressKeywords, refusal, shapes_of
from pytest_dsv4.contracts.kernel import Form, Kernel, Reads, Returns, Updates


def _of_each_token(columns: str, dtype: str, fill: float, **more: Any) -> Reads:
    return Reads(
        f"max_tokens {columns}", dtype, fill, in_use=lambda c, step: c.steps[step].tokens, **more
    )


def _half_a_projection() -> Reads:
    return _of_each_token(
        "columns", "float32", math.nan, strides=lambda c: (c.columns * (1 + c.strided), 0)
    )


KERNEL = Kernel(
    "compress",
    CompressCase,
    {
        "kv": _half_a_projection(),
        "gate": _half_a_projection(),
        "kv_gate": _of_each_token("fused_columns", "float32", math.nan, on_request=True),
        "positions": _of_each_token("", "int64", 0, planned=True),
        "requests": _of_each_token("", "int32", 0, planned=True),
        "query_start_loc": Reads(lambda case: f"{case.max_requests + 1}", "int32", planned=True),
        "position_bias": Reads("ratio columns", "float32", math.nan, constant=True),
        "norm_weight": Reads("width", "bfloat16", math.nan, constant=True),
        "cos_sin": Reads("max_seq_len 64", "float32", math.nan, constant=True),
        "slots": _of_each_token("", "int64", 0, planned=True, when=lambda case: case.pool),
        "cache": pools.cache(Updates, lambda case: case.pool),
    },
    refusal,
    returns={"entries": Returns(None, "floats", optional=True, form=Form(lambda _: ("bfloat16",)))},
    fixed={
        "ratio": lambda case: case.ratio,
        "width": lambda case: case.width,
        "epsilon": lambda case: case.epsilon,
        "next_n": lambda case: case.next_n,
        "max_requests": lambda case: case.max_requests,
        "max_tokens": lambda case: case.max_tokens,
        "max_seq_len": lambda case: case.max_seq_len,
        "format": lambda case: case.pool and case.pool.format,
    },
    stepwise={"phase": lambda case, step: case.steps[step].phase},
    eager=lambda case, step: not (case.prefill_graphs or case.steps[step].is_uniform),
    features=("cache", "kv_gate"),
    keywords=CompressKeywords,
    shapes_of=shapes_of,
    rows="tokens",
    row_inputs=("kv", "gate"),
)
CONTRACT = KERNEL.contract()
