"""Sparse attention.

Each head of each token attends to the cache slots that the token's row of `indices` names, and to
those of a second cache if there is one. A slot is both key and value. Entries of -1, and those past
`lengths`, name nothing.
"""

import math
from collections.abc import Callable

from pytest_dsv4.contracts.attention.cases import WIDTH, AttentionCase
from pytest_dsv4.contracts.attention.limits import AttentionKeywords, refusal, shapes_of
from pytest_dsv4.contracts.kernel import Form, Kernel, Reads, Returns, Writes

_OneCache = Callable[[AttentionCase], AttentionCase | None]
_QUERIES = f"tokens given_heads {WIDTH}"


def _indices(of: _OneCache) -> Reads:
    return Reads(
        lambda case: f"tokens {_one(of, case).k}",
        "int32",
        strides=lambda case: (_one(of, case).k + 64 * case.strided, 0),
        when=of,
    )


def _pages(of: _OneCache) -> Reads:
    return Reads(
        lambda case: "{0.pages} {0.page_size} 1 {0.record_bytes}".format(_one(of, case)),
        "uint8",
        lambda case: 0xFF if case.junk == "nan" else 0x7E,
        strides=lambda case: (_one(of, case).page_stride, 0),
        when=lambda case: of(case) and case.page_size,
        rows_before=lambda case: _one(of, case).first_slot // _one(of, case).page_size,
    )


def _lengths(of: _OneCache) -> Reads:
    return Reads("tokens", "int32", planned=True, when=lambda c: of(c) and _one(of, c).lengths)


def _one(of: _OneCache, case: AttentionCase) -> AttentionCase:
    return of(case) or case


def _first(case: AttentionCase) -> AttentionCase:
    return case


def _second(case: AttentionCase) -> AttentionCase | None:
    return case.caches.get("extra_")


_EXTRA = ("extra_paged_kv", "extra_indices", "extra_lengths")

KERNEL = Kernel(
    "attention",
    AttentionCase,
    {
        "q": Reads(
            _QUERIES,
            "bfloat16",
            448,
            strides=lambda case: ((case.given_heads + 48 * case.strided) * WIDTH, 0),
        ),
        "indices": _indices(_first),
        "kv": Reads(
            f"slots {WIDTH}",
            "bfloat16",
            lambda case: math.nan if case.junk == "nan" else 448,
            when=lambda case: not case.page_size,
            rows_before=lambda case: case.first_slot,
        ),
        "paged_kv": _pages(_first),
        "lengths": _lengths(_first),
        "sink": Reads("given_heads", "float32", 100, planned=True, when=lambda case: case.sink),
        "extra_indices": _indices(_second),
        "extra_paged_kv": _pages(_second),
        "extra_lengths": _lengths(_second),
        "out": Writes(
            _QUERIES,
            "bfloat16",
            math.nan,
            strides=lambda case: ((case.given_heads + 48 * case.strided_out) * WIDTH, 0),
            on_request=True,
        ),
    },
    refusal,
    returns={
        "out": Returns(
            _QUERIES, "floats", form=Form(lambda _: ("bfloat16",), rows_apart=True, alignment=16)
        )
    },
    fixed={
        "scale": lambda case: case.scale,
        "format": lambda case: case.format if case.page_size else None,
        "extra_format": lambda case: case.extra and case.extra.format,
    },
    features=("lengths", "sink", "paged_kv", "extra_paged_kv", "extra_lengths", "out", "format"),
    later=(*_EXTRA, "out", "format", "extra_format"),
    keywords=AttentionKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {
        "heads": (case.given_heads,),
        "k": tuple(one.k for one in case.caches.values()),
    },
    rows="tokens",
    row_inputs=("indices", "lengths", "extra_indices", "extra_lengths"),
)
CONTRACT = KERNEL.contract()
