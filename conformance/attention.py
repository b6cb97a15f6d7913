"""Sparse attention.

Each head of each token takes a softmax of `scale * q . slot` over the slots that its row of
`indices` names, and returns those same slots, weighted. A sink adds to the softmax's sum alone.

Every clause holds the output to a bound around float64. The slots that no key names hold values
that would dominate, and no input may be written.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_dsv4.contracts.attention import KERNEL, limits
from pytest_dsv4.contracts.attention.cases import AttentionCase, Row
from pytest_dsv4.contracts.attention.strategies import (
    ANY_ROW,
    BENIGN,
    STANDARD_CASES,
    Batches,
    cut_off,
    empty,
    examples,
    full,
    holed,
    short,
)
from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.standard import each_matches, right, rule, standard_clauses
from pytest_dsv4.core.clauses import allows, claims, clause, feature, rows_over

if TYPE_CHECKING:
    from pytest_dsv4.contracts.attention.oracle import Attended
    from pytest_dsv4.contracts.trial import Trial

STANDARD = standard_clauses(KERNEL, STANDARD_CASES)


def one_token(row: Row, **more: object) -> AttentionCase:
    return AttentionCase(1, 16, 128, 256, ((row,),), **more)  # type: ignore[arg-type]


# Arithmetic


output = rule(
    "attention.output",
    "required",
    "The output is the softmax-weighted sum of the named slots, the first and last included.",
    cases=Batches(BENIGN, caches=("dense", "spikes"), sharpness=(-2, 0, 1), names_ends=True),
    weight=0.5,
)

every_key = rule(
    "attention.every-key",
    "required",
    "Of 512 keys or more, each counts, and counts once.",
    cases=Batches(full, full, least_k=512, cpu_tokens=(1,)),
    weight=0.25,
)

large_scores = rule(
    "attention.large-scores",
    "required",
    "Scores far above or below 0, or far apart, neither overflow, nor vanish beside a mask.",
    cases=Batches(one_of(short, holed, full), sharpness=(0, 4, 6), shifts=(-1, 1, 0)),
    pinned=examples(*(one_token(Row(100, 128), shift=shift) for shift in (-1, 1))),
    weight=0.5,
)

sink = rule(
    "attention.sink",
    "required",
    "A head's sink joins the softmax's sum as a score with no value. One of -inf does nothing.",
    cases=Batches(ANY_ROW, features=("sink",)),
    needs=[feature("sink")],
    weight=0.5,
)


# What must not reach the output


masked_entries = rule(
    "attention.masked-entries",
    "required",
    "An entry of -1 names nothing, wherever in the row it stands, and however many there are.",
    cases=Batches(one_of(holed, holed, short)),
    pinned=examples(one_token(Row(112, 128, "leading"))),
)

empty_rows = rule(
    "attention.empty-rows",
    "required",
    "A token with no key, as a padding token has, gives zeros.",
    cases=Batches(empty),
    pinned=examples(one_token(Row(0, 128))),
    weight=0.5,
)

lengths = rule(
    "attention.lengths",
    "required",
    "Entries past a row's length name nothing, though they hold slots that exist.",
    cases=Batches(cut_off("unnamed"), features=("lengths",)),
    pinned=examples(one_token(Row(5, 5, past="unnamed"), lengths=True)),
    needs=[feature("lengths")],
    weight=0.5,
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
    "Slots that no key names, slot 0 among them, may hold NaN: a weight of 0 does not hide it.",
    cases=Batches(one_of(short, holed, empty), junk="nan", cut_off_too=True),
    pinned=examples(one_token(Row(100, 128), junk="nan")),
    weight=0.5,
)


# Heads


head_counts = rule(
    "attention.head-counts",
    "required",
    "Every head is right, from 8 of them to 128.",
    cases=Batches(BENIGN, all_heads=True, cpu_tokens=(1,)),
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
    """Fewer than 64 heads are right both as they are, and padded to 64 with zeros."""
    right(itertools.chain(without_padding(attention), attention.eager()))


# Batches and buffers


paged_cache = rule(
    "attention.paged-cache",
    "required",
    "A page holds its slots' 448 e4m3 and 64 bf16 values, and after them all, their scales.",
    cases=Batches(BENIGN, caches=("spikes", "dense"), features=("paged_kv",), names_ends=True),
    needs=[feature("paged_kv")],
    weight=0.5,
)

page_stride = rule(
    "attention.page-stride",
    "required",
    "Pages lie a stride apart, which may be more than their size.",
    cases=Batches(BENIGN, features=("paged_kv",), page_gaps=True),
    needs=[feature("paged_kv")],
    weight=0.25,
)

many_tokens = rule(
    "attention.many-tokens",
    "required",
    "Batches on either side of 64 tokens, where engines change kernel, are right.",
    cases=Batches(ANY_ROW, tokens=(65, 64, 133, 256), cpu_tokens=(65,), cpu_k=0),
    needs=[rows_over(64)],
    weight=0.1,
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
