"""Sparse attention.

Each head of each token takes a softmax of `scale * q . slot` over the slots that its row of
`indices` names, and returns those same slots, weighted. A sink adds to the softmax's sum alone.

Every clause holds the output to a bound around float64. The slots that no key names hold values
that would dominate, and no input may be written.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.attention import limits
from pytest_dsv4.contracts.attention.cases import AttentionCase, Row
from pytest_dsv4.contracts.attention.strategies import (
    ANY_ROW,
    BENIGN,
    Batches,
    cut_off,
    empty,
    examples,
    full,
    holed,
    short,
)
from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.core.clauses import (
    allows,
    claims,
    clause,
    feature,
    gpu,
    graphs,
    rows_over,
    strided,
)

if TYPE_CHECKING:
    from pytest_dsv4.contracts.attention.trial import AttentionTrial


def one_token(row: Row, **more: object) -> AttentionCase:
    return AttentionCase(1, 16, 128, 256, ((row,),), **more)  # type: ignore[arg-type]


def every_step_is_within_bound(attention: AttentionTrial) -> None:
    for attended in attention.eager():
        attended.expect_within_bound()


# Arithmetic


@clause(
    "attention.output",
    "required",
    cases=Batches(BENIGN, caches=("dense", "spikes"), sharpness=(-2, 0, 1), names_ends=True),
    weight=0.5,
)
def output(attention: AttentionTrial) -> None:
    """The output is the softmax-weighted sum of the named slots, the first and last included."""
    every_step_is_within_bound(attention)


@clause(
    "attention.every-key",
    "required",
    cases=Batches(full, full, least_k=512, cpu_tokens=(1,)),
    weight=0.25,
)
def every_key(attention: AttentionTrial) -> None:
    """Of 512 keys or more, each counts, and counts once."""
    every_step_is_within_bound(attention)


@clause(
    "attention.large-scores",
    "required",
    cases=Batches(one_of(short, holed, full), sharpness=(0, 4, 6), shifts=(-1, 1, 0)),
    pinned=examples(*(one_token(Row(100, 128), shift=shift) for shift in (-1, 1))),
    weight=0.5,
)
def large_scores(attention: AttentionTrial) -> None:
    """Scores far above or below 0, or far apart, neither overflow, nor vanish beside a mask."""
    every_step_is_within_bound(attention)


@clause(
    "attention.sink",
    "required",
    cases=Batches(ANY_ROW, features=("sink",)),
    needs=[feature("sink")],
    weight=0.5,
)
def sink(attention: AttentionTrial) -> None:
    """A head's sink joins the softmax's sum as a score with no value. One of -inf does nothing."""
    every_step_is_within_bound(attention)


# What must not reach the output


@clause(
    "attention.masked-entries",
    "required",
    cases=Batches(one_of(holed, holed, short)),
    pinned=examples(one_token(Row(112, 128, "leading"))),
)
def masked_entries(attention: AttentionTrial) -> None:
    """An entry of -1 names nothing, wherever in the row it stands, and however many there are."""
    every_step_is_within_bound(attention)


@clause(
    "attention.empty-rows",
    "required",
    cases=Batches(empty),
    pinned=examples(one_token(Row(0, 128))),
    weight=0.5,
)
def empty_rows(attention: AttentionTrial) -> None:
    """A token with no key, as a padding token has, gives zeros."""
    every_step_is_within_bound(attention)


@clause(
    "attention.lengths",
    "required",
    cases=Batches(cut_off("unnamed"), features=("lengths",)),
    pinned=examples(one_token(Row(5, 5, past="unnamed"), lengths=True)),
    needs=[feature("lengths")],
    weight=0.5,
)
def lengths(attention: AttentionTrial) -> None:
    """Entries past a row's length name nothing, though they hold slots that exist."""
    every_step_is_within_bound(attention)


@clause(
    "attention.wild-entries",
    "hardened",
    cases=Batches(cut_off("wild"), features=("lengths",)),
    needs=[feature("lengths"), allows("wild_past_lengths")],
    weight=0.25,
)
def wild_entries(attention: AttentionTrial) -> None:
    """Entries past a row's length are not followed, even when they are far out of range."""
    every_step_is_within_bound(attention)


@clause(
    "attention.unnamed-slots",
    "required",
    cases=Batches(one_of(short, holed, empty), junk="nan", cut_off_too=True),
    pinned=examples(one_token(Row(100, 128), junk="nan")),
    weight=0.5,
)
def unnamed_slots(attention: AttentionTrial) -> None:
    """Slots that no key names, slot 0 among them, may hold NaN: a weight of 0 does not hide it."""
    every_step_is_within_bound(attention)


# Heads


@clause("attention.head-counts", "required", cases=Batches(BENIGN, all_heads=True, cpu_tokens=(1,)))
def head_counts(attention: AttentionTrial) -> None:
    """Every head is right, from 8 of them to 128."""
    every_step_is_within_bound(attention)


@clause(
    "attention.padded-heads",
    "required",
    cases=Batches(BENIGN, padded=True, all_heads=True, cpu_tokens=(1,)),
    needs=[limits.padded_heads],
    weight=0.25,
)
def padded_heads(attention: AttentionTrial) -> None:
    """Fewer than 64 heads are right both as they are, and padded to 64 with zeros."""
    for attended in (*attention.native(), *attention.eager()):
        attended.expect_within_bound()


# Batches and buffers


@clause(
    "attention.paged-cache",
    "required",
    cases=Batches(BENIGN, caches=("spikes", "dense"), features=("paged_kv",), names_ends=True),
    needs=[feature("paged_kv")],
    weight=0.5,
)
def paged_cache(attention: AttentionTrial) -> None:
    """A page holds its slots' 448 e4m3 and 64 bf16 values, and after them all, their scales."""
    every_step_is_within_bound(attention)


@clause(
    "attention.page-stride",
    "required",
    cases=Batches(BENIGN, features=("paged_kv",), page_gaps=True),
    needs=[feature("paged_kv")],
    weight=0.25,
)
def page_stride(attention: AttentionTrial) -> None:
    """Pages lie a stride apart, which may be more than their size."""
    every_step_is_within_bound(attention)


@clause(
    "attention.strides",
    "required",
    cases=Batches(BENIGN, strided=True, tokens=(2, 3, 8), cpu_tokens=(2,)),
    needs=[strided, rows_over(1)],
    weight=0.25,
)
def strides(attention: AttentionTrial) -> None:
    """The queries may be the first heads of a wider buffer, and the indices its first columns."""
    every_step_is_within_bound(attention)


@clause(
    "attention.many-tokens",
    "required",
    cases=Batches(ANY_ROW, tokens=(65, 64, 133, 256), cpu_tokens=(65,), cpu_k=0),
    needs=[rows_over(64)],
    weight=0.1,
)
def many_tokens(attention: AttentionTrial) -> None:
    """Batches on either side of 64 tokens, where engines change kernel, are right."""
    every_step_is_within_bound(attention)


@clause(
    "attention.no-tokens",
    "required",
    cases=Batches(full, tokens=(0,), cpu_tokens=(0,)),
    needs=[allows("empty_batches")],
    weight=0.1,
)
def no_tokens(attention: AttentionTrial) -> None:
    """A batch of no tokens gives an output of no tokens."""
    every_step_is_within_bound(attention)


@clause("attention.leaves-inputs", "required", cases=Batches(short, steps=(2,)), weight=0.25)
def leaves_inputs(attention: AttentionTrial) -> None:
    """No input is written, and a second call through the same buffers is right too."""
    every_step_is_within_bound(attention)


# Streams and graphs

CHANGING = Batches(ANY_ROW, ANY_ROW, steps=(2, 3), dummy_first=True)


@clause("attention.current-stream", "required", cases=Batches(BENIGN), needs=[gpu], weight=0.1)
def current_stream(attention: AttentionTrial) -> None:
    """The work is ordered on the current stream: after its producer, before its consumer."""
    for attended in attention.behind_a_slow_producer():
        attended.expect_within_bound()


@clause("attention.graph-replay", "required", cases=CHANGING, needs=[graphs], weight=0.5)
def graph_replay(attention: AttentionTrial) -> None:
    """A graph captured once is right on every replay, as indices, lengths and values change."""
    for attended in attention.replayed():
        attended.expect_within_bound()


# Claims


@clause(
    "attention.repeatable",
    "claimed",
    cases=Batches(BENIGN, caches=("dense",), sharpness=(-2,)),
    needs=[claims("repeatable")],
    weight=0.25,
)
def repeatable(attention: AttentionTrial) -> None:
    """The same input gives the same bits."""
    for first in attention.eager():
        for _ in range(2):
            attention.again().expect_same_bits(first, "on the first call")


@clause(
    "attention.replay-bits",
    "claimed",
    cases=CHANGING,
    needs=[claims("repeatable"), graphs],
    weight=0.25,
)
def replay_bits(attention: AttentionTrial) -> None:
    """Each replay of a graph matches the eager call on the same input, in every bit."""
    eager = list(attention.eager())
    for attended, expected in zip(attention.replayed(), eager, strict=True):
        attended.expect_same_bits(expected, "when called eagerly")


@clause(
    "attention.independent-rows",
    "claimed",
    cases=Batches(
        BENIGN, ANY_ROW, steps=(2,), tokens=(2, 3, 8, 17), cpu_tokens=(2, 3), junk="none"
    ),
    needs=[claims("independent_rows"), rows_over(1)],
    weight=0.5,
)
def independent_rows(attention: AttentionTrial) -> None:
    """The other tokens' indices and lengths change no bit of a token's output."""
    kept = slice(attention.case.seed % 2, None, 2)
    first = next(attention.eager())
    attention.beside_other_rows(kept).expect_same_bits(first, "beside other rows", kept)


@clause(
    "attention.padded-bits",
    "claimed",
    cases=Batches(BENIGN, padded=True, native_too=True, all_heads=True, cpu_tokens=(1,)),
    needs=[claims("same_bits_when_padded"), limits.padded_heads, limits.native_heads],
    weight=0.25,
)
def padded_bits(attention: AttentionTrial) -> None:
    """Padding the heads to 64 changes no bit of the live ones."""
    for padded, native in zip(attention.eager(), attention.native(), strict=True):
        padded.expect_same_bits(native, "without the padding heads")
