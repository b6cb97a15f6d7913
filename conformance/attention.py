"""Sparse attention.

Each head of each token takes a softmax of `scale * q . slot` over the slots that its row of
`indices` names, with those of a second cache if there is one, and returns those same slots,
weighted. A sink adds to the softmax's sum alone.

Every clause holds the output to a bound around float64. The slots that no key names hold values
that would dominate, and no input may be written.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pytest_dsv4.contracts.attention import KERNEL, limits
from pytest_dsv4.contracts.attention.cases import AttentionCase, Row
from pytest_dsv4.contracts.attention.limits import FEW_HEADS, LONG_ROWS, OTHER_PAGES
from pytest_dsv4.contracts.attention.rows import (
    ANY_ROW,
    BENIGN,
    cut_off,
    empty,
    full,
    holed,
    negative,
    one_hole,
    short,
)
from pytest_dsv4.contracts.attention.strategies import STANDARD_CASES, Batches, as_listed, examples
from pytest_dsv4.contracts.drawing import one_of, sweep
from pytest_dsv4.contracts.standard import (
    at_full_size,
    each_matches,
    on_rationed_memory,
    right,
    rule,
    standard_clauses,
)
from pytest_dsv4.core.clauses import Scope, allows, claims, clause, feature, rows_over

if TYPE_CHECKING:
    from pytest_dsv4.contracts.attention.oracle import Attended
    from pytest_dsv4.contracts.trial import Trial

STANDARD = standard_clauses(
    KERNEL, STANDARD_CASES, "vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`"
)


def one_token(row: Row, k: int = 128, heads: int = 16, **more: Any) -> AttentionCase:
    return AttentionCase(1, heads, k, 2 * k, ((row,),), **more)


# Arithmetic


output = rule(
    "attention.output",
    "required",
    """The output is the softmax-weighted sum of the named slots, the first and last included.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, in every layer.
    """,
    cases=Batches(BENIGN, caches=("dense", "spikes"), sharpness=(-2, 0, 1), names_ends=True),
    weight=0.5,
)

every_key = rule(
    "attention.every-key",
    "required",
    """Of 512 keys or more, each counts, and counts once.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, past 2,048 tokens of
    context.
    """,
    cases=Batches(full, full, least_k=512, cpu_tokens=(1,)),
    weight=0.25,
)

long_rows = rule(
    "attention.long-rows",
    "required",
    """Of 1,152 keys, and of 8,192 and more, each counts.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`: V4-Pro's prefill has 1,024
    picks and a window, and ratio 128 has 8,192 entries.
    """,
    cases=Batches(
        one_of(full, full, full, short),
        only_k=LONG_ROWS,
        sharpness=(-2,),
        tokens=(1, 2, 6),
        cpu_tokens=(1,),
        wide=True,
    ),
    pinned=examples(*(one_token(Row(k, k), k, sharpness=-2) for k in LONG_ROWS[:2])),
    needs=[limits.some_of("k", LONG_ROWS)],
)

large_scores = rule(
    "attention.large-scores",
    "required",
    """Scores far above or below 0, or far apart, neither overflow, nor vanish beside a mask.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, which do not bound a
    score.
    """,
    cases=Batches(one_of(short, holed, full), sharpness=(0, 4, 6), shifts=(-1, 1, 0)),
    pinned=examples(*(one_token(Row(100, 128), shift=shift) for shift in (-1, 1))),
    weight=0.5,
)

magnitudes = rule(
    "attention.magnitudes",
    "required",
    """Values and scores are right at each size from 2^-8 to 2^8 times the usual.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`: a learned norm weight
    sets the size of both.
    """,
    cases=Batches(
        BENIGN, caches=("dense", "spikes"), sharpness=sweep(-8, 8), exponents=sweep(-8, 8)
    ),
    weight=0.625,
)

sink = rule(
    "attention.sink",
    "required",
    """A head's sink joins the softmax's sum as a score with no value. One of -inf does nothing.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, in every layer.
    """,
    cases=Batches(ANY_ROW, features=("sink",)),
    needs=[feature("sink")],
    weight=0.5,
)


# What must not reach the output


masked_entries = rule(
    "attention.masked-entries",
    "required",
    """An entry of -1 names nothing, wherever in the row it stands, and however many there are.

    Sent by SGLang's `mask_indices_by_length` on ROCm, and by both engines after a short row's keys.
    """,
    cases=Batches(one_of(holed, holed, short)),
    pinned=examples(one_token(Row(112, 128, "leading"))),
)

empty_rows = rule(
    "attention.empty-rows",
    "required",
    """A token with no key, as a padding token has, gives zeros.

    Sent by vLLM's `DeepseekSparseSWAMetadataBuilder`, for each padding token.
    """,
    cases=Batches(empty),
    pinned=examples(one_token(Row(0, 128))),
    weight=0.5,
)

lengths = rule(
    "attention.lengths",
    "required",
    """Entries past a row's length name nothing, though they hold slots that exist.

    Sent by vLLM's `build_c128a_topk_metadata`, which gives a padding token slots and a length of 0.
    """,
    cases=Batches(cut_off("unnamed"), features=("lengths",)),
    pinned=examples(one_token(Row(5, 5, past="unnamed"), lengths=True)),
    needs=[feature("lengths")],
    weight=0.5,
)

negative_lengths = rule(
    "attention.negative-lengths",
    "required",
    """A padding token whose length is below 0 harms no other. Its own output is free.

    Sent by SGLang's `init_forward_metadata_draft_extend`, for a padding request under EAGLE.
    """,
    cases=Batches(
        negative, mixes=False, features=("lengths",), tokens=(4, 2, 8, 17), cpu_tokens=(3,)
    ),
    needs=[feature("lengths"), allows("negative_lengths")],
    weight=0.25,
)

wild_entries = rule(
    "attention.wild-entries",
    "hardened",
    "Entries past a row's length are not followed, even when they are far out of range.",
    cases=Batches(cut_off("wild"), features=("lengths",)),
    needs=[feature("lengths"), allows("wild_past_lengths")],
    weight=0.25,
)

unnamed_slots = rule(
    "attention.unnamed-slots",
    "required",
    """Slots that no key names, slot 0 among them, may hold NaN: a weight of 0 does not hide it.

    Sent by vLLM's `_forward_prefill`, which gathers into memory that nothing has cleared.
    """,
    cases=Batches(one_of(short, holed, empty), junk="nan", cut_off_too=True),
    pinned=examples(one_token(Row(100, 128), junk="nan")),
    weight=0.5,
)


# Heads


def each_head_count(scope: Scope) -> Iterable[AttentionCase]:
    counts = limits.limits_of(scope.target).heads
    return as_listed(*(one_token(Row(100, 128), heads=heads) for heads in counts))(scope)


head_counts = rule(
    "attention.head-counts",
    "required",
    """Every head is right, from 8 of them to 128.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, at each tensor-parallel
    size up to 8.
    """,
    cases=Batches(BENIGN, all_heads=True, cpu_tokens=(1,)),
    pinned=each_head_count,
)

few_heads = rule(
    "attention.few-heads",
    "required",
    """A rank may hold only 1, 2 or 4 heads.

    Sent by vLLM's `rocm_sparse_attn_decode`, which pads no heads, at a tensor-parallel size of 16
    or more.
    """,
    cases=Batches(BENIGN, only_heads=FEW_HEADS, wide=True),
    pinned=as_listed(*(one_token(Row(128, 128), heads=heads) for heads in FEW_HEADS)),
    needs=[limits.some_of("heads", FEW_HEADS)],
)


def without_padding(attention: Trial[AttentionCase, Attended]) -> Iterable[Attended]:
    """The same steps, or none if the target takes no such count of heads."""
    taken = attention.case.heads in attention.keywords.heads
    return attention.on(replace(attention.case, padded=False)).eager() if taken else ()


@clause(
    "attention.padded-heads",
    "required",
    cases=Batches(BENIGN, padded=True, all_heads=True, cpu_tokens=(1,)),
    needs=[limits.padded_heads],
    weight=0.25,
)
def padded_heads(attention: Trial[AttentionCase, Attended]) -> None:
    """Fewer than 64 heads are right both as they are, and padded to 64 with zeros.

    Sent by vLLM's `DeepseekV4FlashMLAAttention`, with tensor parallelism.
    """
    right(itertools.chain(without_padding(attention), attention.eager()))


nan_heads = rule(
    "attention.nan-heads",
    "required",
    """The heads that only pad may hold NaN, which reaches no other head.

    Sent by SGLang's `MQALayer`, which leaves V4's padding heads unset.
    """,
    cases=Batches(BENIGN, padded=True, nan_heads=True, cpu_tokens=(1,)),
    needs=[limits.padded_heads, allows("nan_heads")],
    weight=0.125,
)


# Batches and buffers


paged_cache = rule(
    "attention.paged-cache",
    "required",
    """A page holds its slots' 448 e4m3 and 64 bf16 values, and after them all, their scales.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, in decode.
    """,
    cases=Batches(BENIGN, caches=("spikes", "dense"), features=("paged_kv",), names_ends=True),
    needs=[feature("paged_kv")],
    weight=0.5,
)

page_stride = rule(
    "attention.page-stride",
    "required",
    """Pages lie a stride apart, which may be more than their size.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, which both pad a page.
    """,
    cases=Batches(BENIGN, features=("paged_kv",), page_gaps=True),
    needs=[feature("paged_kv")],
    weight=0.25,
)

page_sizes = rule(
    "attention.page-sizes",
    "required",
    """A page may hold 32 slots, or 128.

    Sent by V4.1's layers, such as vLLM's `DeepseekV41HopperAttention`.
    """,
    cases=Batches(BENIGN, features=("paged_kv",), only_pages=OTHER_PAGES, wide=True),
    pinned=examples(
        *(one_token(Row(128, 128), page_size=n, page_stride=584 * n) for n in OTHER_PAGES)
    ),
    needs=[feature("paged_kv"), limits.some_of("page_sizes", OTHER_PAGES)],
    weight=0.5,
)

v41_records = rule(
    "attention.v41-records",
    "required",
    """V4.1's records of 528 and 288 bytes are read by their format: split within a page, or whole.

    Sent by both engines on SM100, as by SGLang's `flash_mla_mega_decode`.
    """,
    cases=Batches(
        BENIGN, caches=("spikes", "dense"), features=("paged_kv",), only_v41=True, wide=True
    ),
    needs=[feature("paged_kv"), limits.v41_records],
    weight=2,
)

second_cache = rule(
    "attention.second-cache",
    "required",
    """One softmax spans the keys of both caches. A token may have none in either.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `MQALayer`, in decode, in each layer
    that compresses.
    """,
    cases=Batches(
        one_of(full, empty, short, holed, one_hole),
        ANY_ROW,
        features=("extra_paged_kv",),
        names_ends=True,
        cpu_tokens=(2, 3),
        wide=True,
    ),
    needs=[limits.two_caches],
)

out_buffer = rule(
    "attention.out-buffer",
    "required",
    """The result is written to `out`, which may be the first heads of a wider buffer.

    Sent by vLLM's `_forward_decode`.
    """,
    cases=Batches(ANY_ROW, strided_out=True, tokens=(2, 3, 8), cpu_tokens=(2,)),
    needs=[feature("out")],
    weight=0.25,
)


huge_offsets = rule(
    "attention.huge-offsets",
    "required",
    """Slots that lie 4 or 8 GiB into their cache, where a 32-bit offset has wrapped, are right.

    Sent by vLLM's `_forward_decode`, whose caches share one pool of tens of GiB.
    """,
    run=on_rationed_memory,
    cases=Batches(BENIGN, far=True, names_ends=True, tokens=(1, 2), most_k=192, cpu_k=0),
    pinned=examples(one_token(Row(1, 128), first_slot=2**22, names_ends=True)),
    needs=[allows("huge_caches")],
    weight=0.125,
)


many_tokens = rule(
    "attention.many-tokens",
    "required",
    """Batches on either side of 64 tokens, where engines change kernel, are right.

    Sent by SGLang's `flash_mla_with_kvcache_sm120`, which changes kernel there.
    """,
    cases=Batches(ANY_ROW, tokens=(65, 64, 133, 256), cpu_tokens=(65,), cpu_k=0),
    needs=[rows_over(64)],
    weight=0.1,
)

prefill_tokens = rule(
    "attention.prefill-tokens",
    "required",
    """Batches as large as a prefill's are right, to the last token.

    Sent by vLLM's `_forward_prefill`, which gets up to 16,384 tokens.
    """,
    run=at_full_size,
    cases=Batches(
        ANY_ROW,
        tokens=(257, 1025, 2048),
        soak_tokens=(4097, 8192, 16384),
        cpu_tokens=(257, 513),
        most_k=192,
        cpu_k=0,
        wide=True,
    ),
    needs=[rows_over(256)],
    weight=0.05,
)


# Claims


@clause(
    "attention.padded-bits",
    "claimed",
    cases=Batches(BENIGN, padded=True, native_too=True, all_heads=True, cpu_tokens=(1,)),
    needs=[claims("same_bits_when_padded"), limits.padded_heads, limits.native_heads],
    weight=0.25,
)
def padded_bits(attention: Trial[AttentionCase, Attended]) -> None:
    """Padding the heads to 64 changes no bit of the live ones."""
    each_matches(attention.eager(), right(without_padding(attention)), "without the padding heads")
