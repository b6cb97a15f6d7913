"""The gather of a prefill.

Each request's tokens are found through its row of `block_table`, and decoded in order into its
rows of `out`.

Every clause asks for the decoded values exactly. No other row of `out` may be written, and no
input. The cache is always a view that starts inside a larger allocation, and its pages are
shuffled.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.gather import KERNEL
from pytest_dsv4.contracts.gather.cases import Request
from pytest_dsv4.contracts.gather.limits import lengths_over
from pytest_dsv4.contracts.gather.strategies import (
    ANY_REQUEST,
    Batches,
    Kind,
    benign,
    crossing,
    empty,
    example,
    late,
    long,
    short,
    tiled,
    window,
)
from pytest_dsv4.contracts.pools import SHARED_POOL
from pytest_dsv4.contracts.standard import (
    Cases,
    at_full_size,
    on_rationed_memory,
    rule,
    standard_clauses,
)
from pytest_dsv4.core.clauses import allows, feature, rows_over, strided


def several(kind: Kind = benign, beside: Kind = benign, **more: Any) -> Batches:
    return Batches(kind, beside, requests=(2, 3, 4, 7), cpu_requests=(2, 3), **more)


def single(kind: Kind, **more: Any) -> Batches:
    """One request on a CPU."""
    return Batches(kind, cpu_requests=(1,), **more)


STANDARD = standard_clauses(
    KERNEL,
    {
        "leaves-inputs": Cases(several(tiled, short), weight=0.5, name="writes-only-its-rows"),
        "reused-buffers": Cases(Batches(short, ANY_REQUEST, steps=(2, 3)), weight=0.25),
        "strides": Cases(
            several(short, table_gaps=(3, 1, 16), gap_rows=(0, 1)), weight=0.25, level="hardened"
        ),
        "no-requests": Cases(Batches(short, requests=(0,), cpu_requests=(0,)), weight=0.05),
        "current-stream": Cases(Batches(), weight=0.1),
        "graph-replay": Cases(
            Batches(short, ANY_REQUEST, steps=(2, 3)), weight=0.5, level="hardened"
        ),
        "unsigned-offsets": Cases(
            Batches(short, short, requests=(17,), cpu_requests=(17,), reach=2**32), weight=0.03
        ),
        "huge-offsets": Cases(
            Batches(short, short, requests=(9, 17), cpu_requests=(9,), reach=2**31),
            weight=0.05,
            name="huge-workspace",
            sent_by="vLLM's `get_prefill_chunk_plan` for V4.1, whose workspace passes 2^31 values",
        ),
    },
    "vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`",
)


# Decoding


formats = rule(
    "gather.formats",
    "required",
    """In each format that the target takes, a record's values and scales are found and decoded.

    Sent by vLLM's `_forward_prefill` and `sparse_attn_indexer`, and by SGLang's
    `_forward_prefill_sparse` and its indexers.
    """,
    cases=single(short),
    pinned=example(Request(2), each="format"),
    weight=2.5,
)

codes = rule(
    "gather.codes",
    "required",
    """Every finite code is exact under every scale from 2^-32 to 2^16, and so is a record of zeros.

    An e4m3 scale is any that is not negative, and an fp32 scale has all its bits. The spare byte of
    V4's record holds anything.

    Sent by vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`, whose writers use each
    code.
    """,
    cases=single(short, contents="codes"),
    pinned=example(Request(16), each="format", contents="codes"),
)

extreme_scales = rule(
    "gather.extreme-scales",
    "hardened",
    "So it is under scales from 2^-126 to 2^127, and negative e4m3 ones, if the product is normal.",
    cases=single(short, contents="extreme"),
    weight=0.5,
)

subnormals = rule(
    "gather.subnormals",
    "hardened",
    "A scale byte of 0 means 2^-127, and a subnormal value that `out` can hold is not flushed.",
    cases=single(short, contents="subnormal"),
    needs=[allows("subnormals")],
    weight=0.5,
)

nan_codes = rule(
    "gather.nan-codes",
    "hardened",
    "A code or a scale that is NaN gives no finite value, and spoils no other.",
    cases=single(short, contents="nan"),
    needs=[allows("nan_codes")],
    weight=0.5,
)


# Finding the tokens


lengths = rule(
    "gather.lengths",
    "required",
    """Each request gets its own tokens in order, to the last, among longer and shorter requests.

    Sent by vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`, in every prefill.
    """,
    cases=Batches(tiled),
)

empty_requests = rule(
    "gather.empty-requests",
    "required",
    """A request with nothing to gather writes nothing, and stops no other. All may be such.

    Sent by vLLM's `_forward_prefill`, for a request that is shorter than the compress ratio.
    """,
    cases=Batches(empty, one_of(short, short, empty), cpu_requests=(2, 3, 4, 1)),
    pinned=example(Request(0), Request(3), Request(0), Request(2)),
)

pages = rule(
    "gather.pages",
    "required",
    """At each page size, a request goes on in whichever page its table names next.

    Sent by vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`, with pages of 2 to 256
    tokens.
    """,
    cases=single(crossing, windows_on_a_cpu=True),
    pinned=example(Request(257), each="page_size"),
    weight=1.5,
)

shared_pages = rule(
    "gather.shared-pages",
    "required",
    """A page that several requests name is gathered for each.

    Sent by vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`, with prefix caching.
    """,
    cases=several(shared_pages=(1, 2, 64)),
    needs=[rows_over(1)],
    weight=0.25,
)

last_tokens = rule(
    "gather.last-tokens",
    "required",
    """With `gather_lengths`, a request's last tokens fill its first rows, wherever they start.

    Sent by vLLM's `_forward_prefill`, for the window cache.
    """,
    cases=Batches(window, features=("gather_lengths",), cpu_requests=(1, 2)),
    needs=[feature("gather_lengths")],
    weight=0.5,
)

long_context = rule(
    "gather.long-context",
    "required",
    """So they do when they lie up to 2^20 tokens into the request.

    Sent by vLLM's `_forward_prefill`, for the window of a long prompt's last chunk.
    """,
    cases=Batches(late, short, (1, 2), (1,), features=("gather_lengths",)),
    pinned=example(Request(2**20, 2**20 - 3)),
    needs=[feature("gather_lengths"), lengths_over(2**15)],
    weight=0.5,
)

wild_entries = rule(
    "gather.wild-entries",
    "hardened",
    "The entries of `block_table` that no token needs may be -1, or far out of range.",
    cases=several(one_of(short, empty), wild_entries=True),
    needs=[allows("wild_entries")],
    weight=0.5,
)

long_requests = rule(
    "gather.long-requests",
    "required",
    """A request of thousands of tokens is gathered to its end.

    Sent by vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`, which gather a whole
    compressed cache.
    """,
    run=at_full_size,
    cases=Batches(long, short, (1, 2), (1,)),
    needs=[lengths_over(1024)],
    weight=0.25,
)

many_requests = rule(
    "gather.many-requests",
    "required",
    """So is each of up to 1,025 requests.

    Sent by vLLM's `get_prefill_chunk_plan`, which fills a workspace with short requests.
    """,
    cases=Batches(short, one_of(short, empty), (9, 33, 65, 133, 257, 1025), (17, 33)),
    needs=[rows_over(8)],
    weight=0.2,
)


# Where the buffers lie


page_stride = rule(
    "gather.page-stride",
    "required",
    """Pages are a stride apart, with padding or other layers' pages between them.

    Sent by vLLM's `_forward_prefill` and SGLang's `_forward_prefill_sparse`: both engines pad V4's
    pages to a multiple of 576 bytes.
    """,
    cases=several(short, page_gaps=(1, 2**16)),
    needs=[allows("padded_pages")],
    weight=0.25,
)


huge_offsets = rule(
    "gather.huge-offsets",
    "required",
    """Pages that lie 2 or 4 GiB into their cache, where a 32-bit offset has wrapped, are right.

    Sent by vLLM's `_forward_prefill`, whose caches share one pool of tens of GiB.
    """,
    run=on_rationed_memory,
    cases=Batches(short, short, (1, 2, 4), (1, 2), far=(2**32, 2**31)),
    pinned=example(
        Request(2),
        each="format",
        pool=lambda pool: replace(pool, page_stride=SHARED_POOL, first_page=1994),
    ),
    needs=[allows("huge_caches")],
    weight=0.75,
)


offset = rule(
    "gather.offset",
    "required",
    """Each request's rows start at `offset`, and those before it are left alone.

    Sent by vLLM's `_forward_prefill`, which puts the window after the compressed entries.
    """,
    cases=Batches(short, features=("offset",)),
    needs=[feature("offset")],
    weight=0.25,
)

out_slice = rule(
    "gather.out-slice",
    "required",
    """`out` may be some of each request's rows in a wider workspace.

    Sent by vLLM's mega attention for V4.1, and by SGLang's `_forward_prefill_sparse`.
    """,
    cases=several(short, gap_rows=(1, 128, 7)),
    needs=[strided, rows_over(1)],
    weight=0.25,
)
