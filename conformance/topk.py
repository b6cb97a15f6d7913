"""Sparse top-k.

Row i selects the k largest of its first `clamp(lengths[i], 0, min(stride, max_seq_len))` scores,
as distinct indices, then -1. The order is free, and so is the choice among equal scores.

In every clause the scores outside a row would win if they were read, `out` starts as poison,
and a write to anything but `out` is a violation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from pytest_dsv4.contracts import standard
from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.standard import at_full_size, by_the_tie_rule, standard_clauses
from pytest_dsv4.contracts.topk import KERNEL, limits, rows
from pytest_dsv4.contracts.topk.cases import Row, TopkCase
from pytest_dsv4.contracts.topk.layout import Layout
from pytest_dsv4.contracts.topk.strategies import (
    STANDARD_CASES,
    TIE_AT_RANK_K,
    Batches,
    Example,
    Grouped,
    Interleaved,
    Oversized,
    Prefills,
    examples,
    overrun,
)
from pytest_dsv4.core.clauses import Scope, allows, claims, feature, rows_over, takes

STANDARD = standard_clauses(
    KERNEL, STANDARD_CASES, "vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`"
)

# On a GPU a case costs a fraction of another contract's, and real kernels fail in few of them.
rule = functools.partial(standard.rule, gpu_factor=5)

SELECTS = allows("long_rows")
ORDINARY = one_of(rows.noise, rows.long, rows.close, rows.plateau, rows.short)


# Scores


exact_set = rule(
    "topk.exact-set",
    "required",
    """The selected scores are the k largest of the row.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`, at every step.
    """,
    cases=Batches(ORDINARY, any_features=True),
    pinned=examples(Example(512, [Row(4096, "noise")] * 2)),
    needs=[SELECTS],
    weight=2,
)

close_scores = rule(
    "topk.close-scores",
    "required",
    """Scores one ulp apart are told apart, however many of them lie around rank k.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`: a long row of ordinary
    scores crowds any coarse bin.
    """,
    cases=Batches(
        one_of(rows.close, rows.close, rows.all_close),
        cpu_row_counts=(1, 2, 33),
        cpu_lengths=(4096, 8192, 20000, 20000),
    ),
    pinned=examples(
        *(Example(512, [Row(n + 1, "close", band=n + 1)]) for n in (512, 2048, 4096, 16384)),
        *(Example(512, [Row(20000, "close", band=20000)] * count) for count in (32, 33)),
    ),
    needs=[SELECTS],
    weight=1.5,
)

plateaus = rule(
    "topk.plateaus",
    "required",
    """When many scores tie at rank k, every slot still gets an index of its own.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`: a score is a sum of
    ReLUs, so many are exactly 0.
    """,
    cases=Batches(rows.plateau),
    pinned=examples(
        Example(2048, [Row(8320, "zeros", above=100, band=8220)]),
        Example(512, [Row(513, "plateau", band=513)]),
        Example(512, [Row(4096, "both-zeros", above=100, band=3000)]),
    ),
    needs=[SELECTS],
    weight=2,
)

magnitudes = rule(
    "topk.magnitudes",
    "hardened",
    "Well-separated scores are told apart at each size between the tiny and the huge.",
    cases=Batches(rows.of_any_size),
    needs=[SELECTS],
)

masked_scores = rule(
    "topk.masked-scores",
    "required",
    """A row is exact with 16,384 finite scores in blocks of 8 among -inf, or with its last at +inf.

    Sent by V4.1's candidate layers: vLLM's `apply_candidate_mask`, and SGLang's `consume_decode`
    and `amax_topk_blocks`.
    """,
    cases=Batches(
        one_of(rows.masked, rows.masked, rows.masked, rows.with_newest_pinned),
        lengths=(40000, 131072, 20000, 262144, 2**20),
        cpu_lengths=(40000, 24000),
        cpu_row_counts=(1, 2),
    ),
    pinned=examples(
        Example(512, [Row(131072, "masked", 16384, place="blocks")]),
        Example(512, [Row(131072, "masked", 100, 16284, "blocks")]),
    ),
    needs=[SELECTS, allows("infinite_scores")],
    weight=0.5,
)

infinite_scores = rule(
    "topk.infinite-scores",
    "hardened",
    "Inside a row, +inf is taken first, and -inf is taken where fewer than k scores are finite.",
    cases=Batches(rows.infinite),
    pinned=examples(
        Example(512, [Row(1000, "minus-inf", above=100)]),
        Example(512, [Row(1000, "plus-inf", band=1)]),
    ),
    needs=[SELECTS, allows("infinite_scores")],
)

extreme_scores = rule(
    "topk.extreme-scores",
    "hardened",
    "Finite scores beyond the range of fp16 keep their order, and beat any filler.",
    cases=Batches(rows.extreme),
    pinned=examples(Example(512, [Row(1000, "sunken")])),
    needs=[SELECTS],
)

nan_scores = rule(
    "topk.nan-scores",
    "required",
    """A row with NaN yields distinct indices of its own, or -1. The other rows stay exact.

    Sent by vLLM's `sparse_attn_indexer` in capture passes, which score a cache that nothing has
    written.
    """,
    cases=Batches(rows.with_nan),
    pinned=examples(Example(512, [Row(4096, "nan", above=100), Row(4096)])),
    needs=[SELECTS, allows("nan_scores")],
)

bfloat16 = rule(
    "topk.bfloat16",
    "required",
    """The selection is exact on bf16 scores, where ties are the rule.

    Sent by vLLM's `sparse_attn_indexer` on SM100.
    """,
    cases=Batches(one_of(rows.long, ORDINARY), dtype="bfloat16", any_features=True),
    pinned=examples(Example(512, [Row(4097, "signed", above=100)], Layout("bfloat16"))),
    needs=[SELECTS, limits.bfloat16],
)


# Lengths


short_rows = rule(
    "topk.short-rows",
    "required",
    """What lies past a row's length is never selected, however wide the buffer.

    Sent by vLLM's `sparse_attn_indexer`, whose decode scores are as wide as the longest context.
    """,
    cases=Batches(
        one_of(rows.middling, rows.short),
        beside=one_of(rows.benign, rows.full),
        min_widths=(8192, 131072, 2**20, 0),
        any_junk=True,
    ),
    pinned=examples(Example(512, [Row(4096), Row(5)], Layout(min_width=131072))),
    weight=2,
)

zero_length = rule(
    "topk.zero-length",
    "required",
    """A row of length 0, as a padding request has, is all -1.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`, for padding, and before
    a request's first compressed entry.
    """,
    cases=Batches(rows.empty, min_widths=(4096, 0, 65536), cpu_row_counts=(2, 1, 3)),
    pinned=examples(Example(512, [Row(40000), Row(0), Row(40000)]), Example(512, [Row(0)])),
    weight=0.5,
)

boundary_lengths = rule(
    "topk.boundary-lengths",
    "required",
    """Lengths either side of k, and of each power of two, lose no score at either end.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`, since a context grows
    through every length.
    """,
    cases=Batches(rows.at_boundary, cpu_lengths=(4100, 8200, 33000)),
    pinned=examples(
        *(Example(512, [Row(2**n + d, place="last") for d in (-1, 0, 1)]) for n in range(9, 20))
    ),
)

wide_rows = rule(
    "topk.wide-rows",
    "required",
    """Rows of more than 65,536 scores are exact.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`, on long contexts.
    """,
    cases=Batches(
        rows.full,
        row_counts=(1, 2, 6, 8, 32, 33, 128),
        lengths=(90000, 131072, 262144, 600000, 2**20, 2**20),
        cpu_lengths=(90000, 131072),
        cpu_row_counts=(1, 2),
    ),
    pinned=examples(Example(512, [Row(70000, place="last")]), Example(512, [Row(2**20)] * 128)),
    needs=[SELECTS, limits.width_over(65536)],
    weight=0.5,
)

negative_length = rule(
    "topk.negative-length",
    "hardened",
    "A row of negative length is all -1, and the rows beside it are exact.",
    cases=Batches(rows.negative, beside=one_of(rows.full, rows.benign), min_widths=(4096, 0)),
    pinned=examples(Example(512, [Row(n) for n in (40000, -1, 0, -4, -(2**31), 40000)])),
    needs=[allows("negative_lengths")],
)

length_past_stride = rule(
    "topk.length-past-stride",
    "hardened",
    "A length beyond the stride is clamped to it.",
    cases=Oversized(rows.long, gaps=(0,), min_widths=(0,)),
    pinned=examples(Example(512, [Row(4096)] * 2, adjust=lambda case: overrun(case, 100))),
    needs=[SELECTS, allows("oversized_lengths")],
)

length_past_bound = rule(
    "topk.length-past-bound",
    "hardened",
    "A length beyond `max_seq_len` is clamped to it.",
    cases=Oversized(rows.long, gaps=(0,), past_bound=True),
    pinned=examples(Example(512, [Row(4096)] * 2, adjust=lambda case: overrun(case, 0, 3000))),
    needs=[SELECTS, allows("oversized_lengths"), takes("max_seq_len")],
)


# Batches and buffers


def past_12288_rows(scope: Scope) -> Iterable[TopkCase]:
    on_gpu = examples(Example(512, [Row(640), Row(600), Row(5)], Layout(batch=12289)))
    return on_gpu(scope) if scope.on_gpu else ()  # on a CPU it is the first case drawn


many_rows = rule(
    "topk.many-rows",
    "required",
    """Batches of more than 32 rows are exact.

    Sent by vLLM's `sparse_attn_indexer`, whose default limit is 1,024 requests.
    """,
    cases=Batches(
        rows.long, row_counts=(33, 48, 64, 65, 128), cpu_row_counts=(33, 40), cpu_lengths=(3000,)
    ),
    pinned=examples(Example(512, [Row(600), Row(7), Row(0)] * 11)),
    needs=[rows_over(32)],
    weight=0.25,
)

prefill_rows = rule(
    "topk.prefill-rows",
    "required",
    """Batches as large as a prefill's, on either side of 12,288 rows, are exact.

    Sent by vLLM's `SparseIndexerTopk.forward_prefill`, which gets up to 16,384 rows.
    """,
    run=at_full_size,
    cases=Prefills(
        one_of(rows.full, rows.noise),
        batches=(12289, 129, 1000, 2048, 8192, 12288, 16384),
        cpu_batches=(12289, 2048),
        lengths=(0, 2048, 4096),
        soak_lengths=(16384, 65536, 2**20),
        min_widths=(0,),
        any_features=True,
    ),
    pinned=past_12288_rows,
    needs=[rows_over(128)],
    weight=0.1,
)

grouped_lengths = rule(
    "topk.grouped-lengths",
    "required",
    """With lengths of [requests, next_n], each row has the one at its own place.

    Sent by vLLM's `rocm_aiter_sparse_attn_indexer`, with speculation.
    """,
    cases=Grouped(
        rows.long, row_counts=(2, 6, 12, 24, 48, 96), cpu_row_counts=(2, 6), cpu_lengths=(3000,)
    ),
    pinned=examples(Example(512, [Row(700), Row(5), Row(0), Row(900)], Layout(next_n=2))),
    needs=[feature("next_n")],
    weight=0.25,
)

dirty_workspace = rule(
    "topk.dirty-workspace",
    "required",
    """The result is exact whatever other kernels left in the workspace.

    Sent by vLLM's `SparseIndexerTopk.forward`, whose workspace attention uses too.
    """,
    cases=Batches(
        one_of(rows.full, rows.full, rows.close, rows.benign),
        litters=("counts", "ones", "noise"),
        steps=(1, 2),
    ),
    pinned=examples(Example(512, [Row(262144)] * 2, Layout(litter="ones"))),
    needs=[feature("workspace")],
    weight=0.5,
)

long_short_long = rule(
    "topk.long-short-long",
    "required",
    """A short row between two long ones, on one group of programs, disturbs neither.

    Sent by vLLM's `sparse_attn_indexer` and SGLang's `forward_c4_indexer`, which do not sort a
    batch by length.
    """,
    cases=Interleaved(
        rows.full,
        beside=one_of(rows.short, rows.middling, rows.empty, rows.short),
        row_counts=(8, 12, 16, 24, 32, 64, 128),
        lengths=(40000, 131072, 262144, 2**20, 2**20),
        cpu_row_counts=(6, 9, 12),
        cpu_lengths=(4096, 8192),
    ),
    pinned=examples(
        Example(512, [Row(4096), Row(4096), Row(5), Row(5), Row(4096), Row(4096)]),
        *(
            Example(512, [Row(2**20)] * run + [Row(5)] * run + [Row(2**20)] * run)
            for run in (1, 2, 3, 4)
        ),
    ),
    needs=[SELECTS, rows_over(2)],
)

row_starts = rule(
    "topk.row-starts",
    "required",
    """A row's scores begin at its start, and its indices count from there.

    Sent by vLLM's `rocm_aiter_sparse_attn_indexer`, in prefill.
    """,
    cases=Batches(rows.benign, windows=True),
    pinned=examples(Example(512, [Row(1000, start=3), Row(9, start=700)], Layout(windows=True))),
    needs=[feature("row_starts")],
)

page_table = rule(
    "topk.page-table",
    "required",
    """Index i is written as `page_table[row, i // page_size] * page_size + i % page_size`.

    Sent by SGLang's `forward_c4_indexer`.
    """,
    cases=Batches(rows.benign, paged=True, any_features=True, cpu_row_counts=(2, 1, 3)),
    pinned=examples(*(Example(512, [Row(1000), Row(70)], Layout(page_size=n)) for n in (1, 64))),
    needs=[feature("page_table")],
)


# Claims


tie_rule = rule(
    "topk.tie-rule",
    "claimed",
    "Of the scores that tie at rank k, those with the lowest (or highest) indices are taken.",
    run=by_the_tie_rule,
    cases=Batches(rows.tied, any_features=True),
    pinned=examples(TIE_AT_RANK_K),
    needs=[SELECTS, claims("ties")],
)
