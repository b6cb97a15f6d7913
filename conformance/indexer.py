"""The indexer's scores.

Column j of a token's row is the sum over heads of `weight * relu(q . key j)`, for each j below the
token's length. The later columns are free.

Every token has a query of its own, and every request its own keys. Unless a clause says otherwise,
the values are small integers under power-of-two scales, so each score is exact in fp32 and is held
to that. A target that declares `bfloat16` is held to the bound for those roundings.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_dsv4.contracts.drawing import one_of, sweep
from pytest_dsv4.contracts.indexer import KERNEL, limits
from pytest_dsv4.contracts.indexer.strategies import (
    ANY,
    LIVE,
    MUCH_WORK,
    Batches,
    at_an_edge,
    empty,
    examples,
    long,
    negative,
    several_pages,
    short,
)
from pytest_dsv4.contracts.standard import (
    Cases,
    at_full_size,
    on_rationed_memory,
    rule,
    standard_clauses,
)
from pytest_dsv4.core.clauses import allows, claims, rows_over, strided

_BOTH = "vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`"
_PAGED = limits.keys_in("paged_keys")
_PAGES = Batches(several_pages, source="paged_keys", requests=(2, 3))
# So few requests that no SM has two pieces: `indexer.crowded-empty-rows` has the rest.
_CHANGING = Batches(LIVE, ANY, gpu_requests=(4, 6), steps=(2, 3), dummy_first=True)
_CROWDED = (400, 600, 265, 171)
_ORDINARY = {"values": ("ordinary",)}

STANDARD = standard_clauses(
    KERNEL,
    {
        "strides": Cases(
            replace(_PAGES, choices={"strided": (True,)}),
            weight=0.25,
            limits=[strided, rows_over(1), _PAGED],
            sent_by="vLLM's `DeepseekV32IndexerMetadataBuilder`, which may slice a wider table",
        ),
        "no-tokens": Cases(Batches(short, requests=(0,), gpu_requests=()), weight=0.05),
        "leaves-inputs": Cases(Batches(short, steps=(2,)), weight=0.125),
        "current-stream": Cases(Batches(), weight=0.1),
        "graph-replay": Cases(_CHANGING, weight=0.5),
        "repeatable": Cases(Batches(choices=_ORDINARY), weight=0.125),
        "replay-bits": Cases(replace(_CHANGING, steps=(2,), choices=_ORDINARY), weight=0.125),
        "independent-rows": Cases(
            Batches(requests=(2, 3), per_request=(1,), steps=(2,), choices=_ORDINARY), weight=0.375
        ),
        "reused-buffers": Cases(replace(_CHANGING, steps=(3,), dummy_first=False), weight=0.5),
        "result-form": Cases(Batches(short, short, requests=(2, 1)), weight=0.125),
    },
    _BOTH,
)


# Arithmetic


scores = rule(
    "indexer.scores",
    "required",
    f"""Each head's product goes through the ReLU, and then counts by its weight, of either sign.

    Sent by {_BOTH}, in each layer that has an indexer.
    """,
    cases=Batches(),
    weight=0.5,
)

magnitudes = rule(
    "indexer.magnitudes",
    "required",
    f"""Keys and weights are right at each size from 2^-16 to 2^12 times the usual.

    Sent by {_BOTH}: a writer floors a key's scale near 2^-22, and nothing bounds a weight.
    """,
    cases=Batches(
        short, short, choices=dict.fromkeys(("key_exponent", "weight_exponent"), sweep(-16, 12))
    ),
    weight=0.625,
)

ordinary_values = rule(
    "indexer.ordinary-values",
    "required",
    f"""On bell-shaped values that fill their type, scores are within what FP8 tensor cores lose.

    Sent by {_BOTH}.
    """,
    cases=Batches(choices=_ORDINARY),
    weight=0.25,
)

precision = rule(
    "indexer.precision",
    "required",
    f"""Every bit of a weight and of an element counts, subnormals too, to within fp32's rounding.

    Sent by {_BOTH}, whose weights are fp32.
    """,
    cases=Batches(several_pages, choices={"values": ("fine",)}),
    weight=0.25,
)

plain_scales = rule(
    "indexer.plain-scales",
    "required",
    """A key's fp32 scale need not be a power of two.

    Sent by SGLang's `C4Indexer`, whose keys are scaled to fill e4m3 exactly.
    """,
    cases=Batches(
        formats=("indexer-fp8", "indexer-fnuz"),
        choices={"values": ("fine", "fine", "ordinary"), "plain_scales": (True,)},
    ),
    needs=[limits.some_format("indexer-fp8", "indexer-fnuz")],
    weight=0.25,
)

mxfp4 = rule(
    "indexer.mxfp4",
    "required",
    """MXFP4 queries and keys have the even element in the low nibble, and a scale for each 32.

    Sent by SGLang's `decode_scores`, for V4.1.
    """,
    cases=Batches(formats=("indexer-mxfp4",)),
    needs=[limits.some_format("indexer-mxfp4")],
    weight=0.25,
)


# Lengths


row_ends = rule(
    "indexer.row-ends",
    "required",
    f"""A row is right to its last key, on either side of the end of a page or a tile.

    Sent by {_BOTH}, as a context grows.
    """,
    cases=Batches(at_an_edge, one_of(at_an_edge, short)),
)

full_rows = rule(
    "indexer.full-rows",
    "required",
    """A row may fill `max_seq_len`, which is any number, and the next row is still right.

    Sent by vLLM's `sparse_attn_indexer`, whose width in prefill is the longest row's.
    """,
    cases=Batches(short, requests=(2, 3), per_request=(1, 2, 2), full=True),
    pinned=examples(
        *({"requests": 2, "steps": ((100,),), "max_seq_len": 100, "per_request": n} for n in (1, 2))
    ),
)

little_work = rule(
    "indexer.little-work",
    "required",
    """A batch may have no key at all, or fewer keys than the GPU has SMs.

    Sent by vLLM's `DeepseekV32IndexerMetadataBuilder`, for a rank that has only padding, and for
    prompts of a few tokens.
    """,
    cases=Batches(one_of(empty, short), empty, requests=(1, 32, 2, 33), gpu_requests=(8, 64, 128)),
    pinned=examples({"requests": 32, "steps": ((0,),)}, {"requests": 1, "steps": ((1,),)}),
)

empty_rows = rule(
    "indexer.empty-rows",
    "required",
    """A row of no keys harms no other, wherever it stands among long and short ones.

    Sent by vLLM's `DeepseekV32IndexerMetadataBuilder`, for padding, and for a request with fewer
    tokens than the compress ratio.
    """,
    cases=Batches(empty, one_of(short, LIVE, LIVE, empty), (5, 3, 7), (4, 6)),
    pinned=examples({"requests": 4, "steps": ((5, 0, 5, 300),)}),
)

much_work = rule(
    "indexer.much-work",
    "required",
    f"""Batches of about one piece of 256 keys for each SM, and of several, are right.

    Sent by {_BOTH}, under load.
    """,
    run=at_full_size,
    cases=Batches(requests=(3, 7), gpu_requests=(), work=MUCH_WORK),
    needs=[rows_over(64)],
    weight=0.75,
)

crowded_empty_rows = rule(
    "indexer.crowded-empty-rows",
    "required",
    """A row of no keys harms no other where each SM works through several rows.

    Sent by vLLM's `DeepseekV32IndexerMetadataBuilder`, under load, for a request with fewer tokens
    than the compress ratio.
    """,
    run=at_full_size,
    cases=Batches(empty, one_of(short, LIVE, LIVE, empty), (3, 7), (), _CROWDED),
    pinned=examples({"requests": 600, "steps": ((1, 0),)}),
    needs=[rows_over(64)],
    weight=0.5,
)

long_rows = rule(
    "indexer.long-rows",
    "required",
    f"""Rows of up to 262,144 keys, and of 1,048,576 at `soak`, are right beside short ones.

    Sent by {_BOTH}, at the longest contexts.
    """,
    run=at_full_size,
    cases=Batches(long, requests=(1, 2), gpu_requests=(3, 5)),
    needs=[limits.long_rows],
    weight=0.5,
)

negative_lengths = rule(
    "indexer.negative-lengths",
    "hardened",
    "A row whose length is below 0 has no keys, and harms no other.",
    cases=Batches(negative, requests=(3, 2), gpu_requests=(4, 6)),
    pinned=examples({"requests": 2, "steps": ((-1, 200),)}),
    needs=[allows("negative_lengths"), rows_over(1)],
    weight=0.5,
)


# Several tokens of one request


drafts = rule(
    "indexer.drafts",
    "required",
    """Each token of a request has its own query and length, in one row of the table or in several.

    Sent by vLLM's `DeepseekV32IndexerMetadataBuilder`, natively or flattened, with speculation.
    """,
    cases=Batches(
        one_of(at_an_edge, LIVE), requests=(1, 2), per_request=(2, 4, 2, 4, 6, 3), odd_groups=False
    ),
    pinned=examples({"requests": 1, "steps": ((8,),), "per_request": 4}),
    needs=[rows_over(1)],
    weight=1.5,
)

odd_drafts = rule(
    "indexer.odd-drafts",
    "required",
    """A `next_n` that is no power of two is right, unless the target's limit leaves it out.

    Sent by SGLang's `decode_scores`, when it is set to score V4.1's six verified tokens together.
    """,
    cases=Batches(
        one_of(short, at_an_edge),
        short,
        requests=(2, 1),
        per_request=(3, 6, 5),
        groups_only=True,
        source="paged_keys",
    ),
    pinned=examples({"requests": 2, "steps": ((8,),), "per_request": 3}),
    needs=[limits.some_group(3, 5, 6), rows_over(5)],
    weight=0.5,
)

prefill = rule(
    "indexer.prefill",
    "required",
    f"""Thousands of tokens of a few requests, each with the keys before it, are right.

    Sent by {_BOTH}, in prefill.
    """,
    run=at_full_size,
    cases=Batches(one_of(empty, short, several_pages), short, gpu_requests=(), prefill=True),
    needs=[rows_over(256)],
    weight=0.25,
)


# Where the keys are


row_starts = rule(
    "indexer.row-starts",
    "required",
    """Flat keys begin at the row's start, which has no alignment. That key is column 0.

    Sent by vLLM's `sparse_attn_indexer`, which gathers the requests of a prefill end to end.
    """,
    cases=Batches(requests=(3, 2, 5), per_request=(1, 3, 2), source="keys"),
    needs=[limits.keys_in("keys"), rows_over(1)],
    weight=0.5,
)

pages = rule(
    "indexer.pages",
    "required",
    f"""Pages lie in any order. Each holds the elements of all its keys, and then their scales.

    Sent by {_BOTH}, in decode.
    """,
    cases=_PAGES,
    pinned=examples({"requests": 2, "steps": ((200,),), "page_size": 64}),
    needs=[_PAGED],
)

shared_pages = rule(
    "indexer.shared-pages",
    "required",
    f"""Requests may begin with the same pages, and go on with their own.

    Sent by {_BOTH}, with a cached prefix.
    """,
    cases=replace(_PAGES, choices={"shared_pages": (1, 2, 4)}),
    needs=[_PAGED, rows_over(1)],
    weight=0.5,
)

page_stride = rule(
    "indexer.page-stride",
    "required",
    """Pages lie a stride apart, which may be more than their size.

    Sent by vLLM's `sparse_attn_indexer`, whose pages lie among those of the other layers.
    """,
    cases=replace(_PAGES, gaps=(1, 30000)),
    needs=[_PAGED, allows("padded_pages")],
    weight=0.25,
)


huge_offsets = rule(
    "indexer.huge-offsets",
    "required",
    """Pages that lie 2 or 4 GiB into their cache, where a 32-bit offset has wrapped, are right.

    Sent by vLLM's `sparse_attn_indexer`, whose caches share one pool of tens of GiB.
    """,
    run=on_rationed_memory,
    cases=Batches(
        several_pages, short, requests=(1, 2), gpu_requests=(), source="paged_keys", far=True
    ),
    pinned=examples({"requests": 1, "steps": ((64,),), "page_size": 64, "far": (2**31, False)}),
    needs=[_PAGED, allows("huge_caches")],
    weight=0.25,
)


# What must not reach a score


unused_slots = rule(
    "indexer.unused-slots",
    "required",
    """The slots that no token scores, the rest of a last page among them, may hold NaN.

    Sent by vLLM's `sparse_attn_indexer`, whose pages may last have held another kind of cache.
    """,
    cases=Batches(choices={"nan_unused": (True,)}),
    weight=0.25,
)

table_tail = rule(
    "indexer.table-tail",
    "hardened",
    "The table's entries past a request's pages are not followed, be they -1 or far too large.",
    cases=Batches(
        short, several_pages, (2, 3), source="paged_keys", choices={"tail": ("wild", "minus-one")}
    ),
    needs=[_PAGED],
    weight=0.25,
)


# Claims


masked_tail = rule(
    "indexer.masked-tail",
    "claimed",
    "Each column from a token's length to `max_seq_len` holds -inf: a draft sees no later key.",
    cases=Batches(LIVE, ANY, (1, 2), (4, 6), per_request=(2, 4, 1), choices={"masked": (True,)}),
    pinned=examples({"requests": 1, "steps": ((8,),), "per_request": 4, "masked": True}),
    needs=[claims("masks_tail")],
)
