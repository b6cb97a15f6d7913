"""The indexer's scores.

Column j of a token's row is the sum over heads of `weight * relu(q . key j)`, for each j below the
token's length. The keys lie in pages, or flat from the row's start. Later columns are free.
"""

import math
from operator import attrgetter

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.indexer.limits import IndexerKeywords, refusal, shapes_of
from pytest_dsv4.contracts.kernel import Form, Kernel, Reads, Returns, Writes

_LARGE = 240
"""Every type of element holds it, and as a scale's byte it is 2^113."""


def _elements(case: IndexerCase) -> str:
    fp8 = "float8_e4m3fnuz" if case.format == "indexer-fnuz" else "float8_e4m3fn"
    return "uint8" if case.layout.is_fp4 else fp8


def _read_by_top_k(keywords: IndexerKeywords) -> tuple[str, ...]:
    return ("float32", "bfloat16") if "scores" in keywords.bfloat16 else ("float32",)


_paged, _flat = attrgetter("pool"), attrgetter("flat_keys")

KERNEL = Kernel(
    "indexer",
    IndexerCase,
    {
        "q": Reads("tokens heads layout.value_bytes", _elements, _LARGE),
        "q_scales": Reads("tokens heads 4", "uint8", _LARGE, when=attrgetter("layout.is_fp4")),
        "weights": Reads("tokens heads", "float32", _LARGE),
        "lengths": Reads("tokens", "int32", planned=True),
        "keys": Reads("flat_keys layout.value_bytes", _elements, _LARGE, when=_flat),
        "key_scales": Reads(
            lambda case: "flat_keys" if case.layout.scale == "fp32" else "flat_keys 4",
            lambda case: "float32" if case.layout.scale == "fp32" else "uint8",
            _LARGE,
            when=_flat,
        ),
        "row_starts": Reads("tokens", "int32", planned=True, when=_flat),
        "paged_keys": pools.cache(Reads, _paged),
        "block_table": Reads(
            "table_rows table_width",
            "int32",
            strides=lambda case: (case.table_width + 3 * case.strided, 0),
            when=_paged,
            planned=True,
        ),
        "scores": Writes(
            "tokens max_seq_len",
            "float32",
            math.nan,
            strides=lambda case: (case.max_seq_len + 256 * case.strided, 0),
            on_request=True,
        ),
    },
    refusal,
    returns={"scores": Returns(None, "floats", form=Form(_read_by_top_k, True, alignment=16))},
    fixed={name: attrgetter(name) for name in ("max_seq_len", "next_n", "format")},
    features=("keys", "paged_keys", "next_n", "q_scales", "scores", "format"),
    keywords=IndexerKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {"heads": (case.heads,)},
    rows="tokens",
    row_inputs=("q", "q_scales", "weights", "lengths"),
)
CONTRACT = KERNEL.contract()
