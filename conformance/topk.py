"""Sparse top-k.

Row i selects the k largest of its first `clamp(lengths[i], 0, min(stride, max_seq_len))` scores,
as distinct indices, then -1. The order is free, and so is the choice among equal scores.

In every clause the scores outside a row would win if they were read, `out` starts as poison,
and a write to anything but `out` is a violation.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.topk import limits, rows
from pytest_dsv4.contracts.topk.cases import Row
from pytest_dsv4.contracts.topk.layout import Layout
from pytest_dsv4.contracts.topk.strategies import (
    Batches,
    Example,
    FarApart,
    Interleaved,
    Oversized,
    examples,
    overrun,
)
from pytest_dsv4.core.clauses import (
    allows,
    claims,
    clause,
    feature,
    gpu,
    graphs,
    rows_over,
    soak,
    strided,
    takes,
)

if TYPE_CHECKING:
    from pytest_dsv4.contracts.topk.trial import TopkTrial

ORDINARY = one_of(rows.noise, rows.long, rows.close, rows.plateau, rows.short)
ANY_LENGTH = one_of(rows.long, rows.short, rows.full, rows.empty)


def every_step_is_exact(topk: TopkTrial) -> None:
    for selection in topk.eager():
        selection.expect_exact()


# Scores


@clause(
    "topk.exact-set",
    "required",
    cases=Batches(ORDINARY, any_features=True),
    pinned=examples(Example(512, [Row(4096, "noise")] * 2)),
    weight=2,
)
def exact_set(topk: TopkTrial) -> None:
    """The selected scores are the k largest of the row."""
    every_step_is_exact(topk)


@clause(
    "topk.close-scores",
    "required",
    cases=Batches(
        one_of(rows.close, rows.close, rows.all_close),
        cpu_row_counts=(1, 2, 33),
        cpu_lengths=(4096, 8192, 20000, 20000),
    ),
    pinned=examples(
        *(Example(512, [Row(n + 1, "close", band=n + 1)]) for n in (512, 2048, 4096, 16384)),
        *(Example(512, [Row(20000, "close", band=20000)] * count) for count in (32, 33)),
    ),
    weight=1.5,
)
def close_scores(topk: TopkTrial) -> None:
    """Scores one ulp apart are told apart, however many of them lie around rank k."""
    every_step_is_exact(topk)


@clause(
    "topk.plateaus",
    "required",
    cases=Batches(rows.plateau),
    pinned=examples(
        Example(2048, [Row(8320, "zeros", above=100, band=8220)]),
        Example(512, [Row(513, "plateau", band=513)]),
        Example(512, [Row(4096, "both-zeros", above=100, band=3000)]),
    ),
)
def plateaus(topk: TopkTrial) -> None:
    """When many scores tie at rank k, every slot still gets an index of its own."""
    every_step_is_exact(topk)


@clause(
    "topk.infinite-scores",
    "required",
    cases=Batches(rows.infinite),
    pinned=examples(
        Example(512, [Row(1000, "minus-inf", above=100)]),
        Example(512, [Row(1000, "plus-inf", band=1)]),
    ),
    needs=[allows("infinite_scores")],
)
def infinite_scores(topk: TopkTrial) -> None:
    """Inside a row, +inf is taken first, and -inf is a score like any other.

    Engines mask candidates with -inf and pin the newest block with +inf.
    """
    every_step_is_exact(topk)


@clause(
    "topk.extreme-scores",
    "hardened",
    cases=Batches(rows.extreme),
    pinned=examples(Example(512, [Row(1000, "sunken")])),
)
def extreme_scores(topk: TopkTrial) -> None:
    """Finite scores beyond the range of fp16 keep their order, and beat any filler."""
    every_step_is_exact(topk)


@clause(
    "topk.nan-scores",
    "hardened",
    cases=Batches(rows.with_nan),
    pinned=examples(Example(512, [Row(4096, "nan", above=100), Row(4096)])),
    needs=[allows("nan_scores")],
)
def nan_scores(topk: TopkTrial) -> None:
    """A row with NaN yields distinct indices of its own, or -1. The other rows stay exact."""
    for selection in topk.eager():
        selection.expect_exact_or_in_range()


@clause(
    "topk.bfloat16",
    "required",
    cases=Batches(one_of(rows.long, ORDINARY), dtype="bfloat16", any_features=True),
    pinned=examples(Example(512, [Row(4097, "signed", above=100)], Layout("bfloat16"))),
    needs=[limits.bfloat16],
)
def bfloat16(topk: TopkTrial) -> None:
    """The selection is exact on bf16 scores, where ties are the rule."""
    every_step_is_exact(topk)


# Lengths


@clause(
    "topk.short-rows",
    "required",
    cases=Batches(
        one_of(rows.middling, rows.short),
        min_widths=(8192, 131072, 2**20, 0),
        any_junk=True,
    ),
    pinned=examples(Example(512, [Row(4096), Row(5)], Layout(min_width=131072))),
)
def short_rows(topk: TopkTrial) -> None:
    """What lies past a row's length is never selected, however wide the buffer."""
    every_step_is_exact(topk)


@clause(
    "topk.zero-length",
    "required",
    cases=Batches(rows.empty, min_widths=(4096, 0, 65536), cpu_row_counts=(2, 1, 3)),
    pinned=examples(Example(512, [Row(40000), Row(0), Row(40000)]), Example(512, [Row(0)])),
    weight=0.5,
)
def zero_length(topk: TopkTrial) -> None:
    """A row of length 0, as a padding request has, is all -1."""
    every_step_is_exact(topk)


@clause(
    "topk.boundary-lengths",
    "required",
    cases=Batches(rows.at_boundary, cpu_lengths=(4100, 8200, 33000)),
    pinned=examples(
        *(Example(512, [Row(2**n + d, place="last") for d in (-1, 0, 1)]) for n in range(9, 20))
    ),
)
def boundary_lengths(topk: TopkTrial) -> None:
    """Lengths either side of k, and of each power of two, lose no score at either end."""
    every_step_is_exact(topk)


@clause(
    "topk.wide-rows",
    "required",
    cases=Batches(
        rows.full,
        row_counts=(1, 2, 6, 8, 32, 33, 128),
        lengths=(90000, 131072, 262144, 600000, 2**20, 2**20),
        cpu_lengths=(90000, 131072),
        cpu_row_counts=(1, 2),
    ),
    pinned=examples(Example(512, [Row(70000, place="last")]), Example(512, [Row(2**20)] * 128)),
    needs=[limits.width_over(65536)],
    weight=0.5,
)
def wide_rows(topk: TopkTrial) -> None:
    """Rows of more than 65,536 scores are exact."""
    every_step_is_exact(topk)


@clause(
    "topk.negative-length",
    "hardened",
    cases=Batches(rows.negative, beside=one_of(rows.full, rows.benign), min_widths=(4096, 0)),
    pinned=examples(Example(512, [Row(n) for n in (40000, -1, 0, -4, -(2**31), 40000)])),
    needs=[allows("negative_lengths")],
)
def negative_length(topk: TopkTrial) -> None:
    """A row of negative length is all -1, and the rows beside it are exact."""
    every_step_is_exact(topk)


@clause(
    "topk.length-past-stride",
    "hardened",
    cases=Oversized(rows.long, gaps=(0,), min_widths=(0,)),
    pinned=examples(Example(512, [Row(4096)] * 2, adjust=lambda case: overrun(case, 100))),
    needs=[allows("oversized_lengths")],
)
def length_past_stride(topk: TopkTrial) -> None:
    """A length beyond the stride is clamped to it."""
    every_step_is_exact(topk)


@clause(
    "topk.length-past-bound",
    "hardened",
    cases=Oversized(rows.long, gaps=(0,), past_bound=True),
    pinned=examples(Example(512, [Row(4096)] * 2, adjust=lambda case: overrun(case, 0, 3000))),
    needs=[allows("oversized_lengths"), takes("max_seq_len")],
)
def length_past_bound(topk: TopkTrial) -> None:
    """A length beyond `max_seq_len` is clamped to it."""
    every_step_is_exact(topk)


# Batches and buffers


@clause(
    "topk.many-rows",
    "required",
    cases=Batches(
        rows.long, row_counts=(33, 48, 64, 65, 128), cpu_row_counts=(33, 40), cpu_lengths=(3000,)
    ),
    pinned=examples(Example(512, [Row(600), Row(7), Row(0)] * 11)),
    needs=[rows_over(32)],
    weight=0.25,
)
def many_rows(topk: TopkTrial) -> None:
    """Batches of more than 32 rows are exact."""
    every_step_is_exact(topk)


@clause(
    "topk.long-short-long",
    "required",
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
    needs=[rows_over(2)],
)
def long_short_long(topk: TopkTrial) -> None:
    """A short row between two long ones, on one group of programs, disturbs neither."""
    every_step_is_exact(topk)


@clause(
    "topk.strides",
    "required",
    cases=Batches(rows.long, gaps=(1, 3, 4, 130, 4099), cpu_row_counts=(2, 3)),
    pinned=examples(Example(512, [Row(1001)] * 3, Layout(gap=2))),
    needs=[strided, rows_over(1)],
    weight=0.5,
)
def strides(topk: TopkTrial) -> None:
    """Rows lie a stride apart, which is not their width and may be odd."""
    every_step_is_exact(topk)


@clause(
    "topk.huge-offsets",
    "required",
    cases=FarApart(rows.long, row_counts=(9, 32, 128), lengths=(4096, 65536)),
    needs=[soak, gpu, strided, rows_over(8)],
    weight=0.004,
)
def huge_offsets(topk: TopkTrial) -> None:
    """Rows that start 2^31 scores or more into the buffer are exact."""
    every_step_is_exact(topk)


@clause(
    "topk.writes-only-out",
    "required",
    cases=Batches(rows.benign, min_widths=(4096, 0, 32768), any_features=True),
    pinned=examples(Example(512, [Row(1000), Row(5)], Layout(min_width=2048, gap=64))),
    weight=0.5,
)
def writes_only_out(topk: TopkTrial) -> None:
    """Nothing is written but `out`: no input, no gap between rows, nothing past a buffer's end."""
    every_step_is_exact(topk)


@clause(
    "topk.reused-buffers",
    "required",
    cases=Batches(one_of(rows.full, rows.full, ANY_LENGTH), steps=(2, 3, 4)),
    pinned=examples(Example(512, [Row(40000)], then=[[Row(40000)], [Row(5)], [Row(39000)]])),
)
def reused_buffers(topk: TopkTrial) -> None:
    """A call is exact whatever earlier calls left in the buffers and the workspace."""
    every_step_is_exact(topk)


@clause(
    "topk.row-starts",
    "required",
    cases=Batches(rows.benign, windows=True),
    pinned=examples(Example(512, [Row(1000, start=3), Row(9, start=700)], Layout(windows=True))),
    needs=[feature("row_starts")],
)
def row_starts(topk: TopkTrial) -> None:
    """A row's scores begin at its start, and its indices count from there."""
    every_step_is_exact(topk)


@clause(
    "topk.page-table",
    "required",
    cases=Batches(rows.benign, paged=True, any_features=True, cpu_row_counts=(2, 1, 3)),
    pinned=examples(*(Example(512, [Row(1000), Row(70)], Layout(page_size=n)) for n in (1, 64))),
    needs=[feature("page_table")],
)
def page_table(topk: TopkTrial) -> None:
    """Index i is written as `page_table[row, i // page_size] * page_size + i % page_size`."""
    every_step_is_exact(topk)


# Streams and graphs

CHANGING = Batches(ANY_LENGTH, beside=ANY_LENGTH, steps=(2, 3, 4), any_features=True)
SHORT_THEN_LONG = Example(
    512, [Row(5), Row(0)], then=[[Row(70000), Row(600)], [Row(0), Row(40000)]]
)


@clause(
    "topk.current-stream",
    "required",
    cases=Batches(rows.long, lengths=(4096, 40000, 262144)),
    pinned=examples(Example(512, [Row(4096)])),
    needs=[gpu],
    weight=0.25,
)
def current_stream(topk: TopkTrial) -> None:
    """The work is ordered on the current stream: after its producer, before its consumer."""
    for selection in topk.behind_a_slow_producer():
        selection.expect_exact()


@clause(
    "topk.graph-replay",
    "required",
    cases=CHANGING,
    pinned=examples(SHORT_THEN_LONG),
    needs=[graphs],
)
def graph_replay(topk: TopkTrial) -> None:
    """A graph captured once is exact on every replay, as lengths and scores change in place."""
    for selection in topk.replayed():
        selection.expect_exact()


# Claims

TIE_AT_RANK_K = Example(512, [Row(40000, "zeros", above=100, band=3000)] * 2)


@clause(
    "topk.tie-rule",
    "claimed",
    cases=Batches(rows.tied, any_features=True),
    pinned=examples(TIE_AT_RANK_K),
    needs=[claims("ties")],
)
def tie_rule(topk: TopkTrial) -> None:
    """Of the scores that tie at rank k, those with the lowest (or highest) indices are taken."""
    for selection in topk.eager():
        selection.expect_ties_to(str(topk.keywords.ties))


@clause(
    "topk.repeatable",
    "claimed",
    cases=Batches(one_of(rows.tied, rows.tied, rows.long)),
    pinned=examples(TIE_AT_RANK_K),
    needs=[claims("repeatable")],
    weight=0.5,
)
def repeatable(topk: TopkTrial) -> None:
    """The same input gives the same indices in the same order, ties included."""
    for first in topk.eager():
        for _ in range(3):
            topk.again().expect_same_bits(first.out, "on the first call")
        first.expect_exact()


@clause(
    "topk.replay-bits",
    "claimed",
    cases=Batches(one_of(rows.tied, ANY_LENGTH), steps=(2, 3), any_features=True),
    pinned=examples(SHORT_THEN_LONG, TIE_AT_RANK_K),
    needs=[claims("repeatable"), graphs],
)
def replay_bits(topk: TopkTrial) -> None:
    """Each replay of a graph matches the eager call on the same input, in every bit."""
    eager = [selection.out for selection in topk.eager()]
    for selection, expected in zip(topk.replayed(), eager, strict=True):
        selection.expect_same_bits(expected, "when called eagerly")
        selection.expect_exact()
