"""Writing tokens into a paged cache.

Each token's values, after an RMSNorm and RoPE if those are asked for, are quantised into the record
at its slot. The record is judged on what it decodes to: its scales may be no coarser than a writer
needs, and under them each element must be the nearest to its value.

In every clause, no byte outside the named records may change, and no input.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.drawing import sweep
from pytest_dsv4.contracts.standard import (
    Cases,
    at_full_size,
    on_rationed_memory,
    rule,
    standard_clauses,
)
from pytest_dsv4.contracts.store import KERNEL, limits
from pytest_dsv4.contracts.store.cases import EXPONENTS, StoreCase
from pytest_dsv4.contracts.store.strategies import Batches, page_1994
from pytest_dsv4.core.clauses import allows, claims, clause, feature, rows_over

if TYPE_CHECKING:
    from pytest_dsv4.contracts.store.oracle import Stored
    from pytest_dsv4.contracts.trial import Trial

EVERY_WRITER = "vLLM's `_fused_qnorm_rope_kv_insert` and SGLang's `_compute_kv_to_cache`"
SERVED_EXPONENTS = sweep(-24, 12)

ORDINARY = Batches()
CHANGING = Batches(steps=(2, 3), cpu_tokens=(2, 3), padding="at-times")
TWO_STEPS = Batches(steps=(2,), tokens=(2, 5, 8, 33), cpu_tokens=(2, 3))

STANDARD = standard_clauses(
    KERNEL,
    {
        "leaves-inputs": Cases(Batches(padding="at-times"), weight=0.5),
        "strides": Cases(
            Batches(row_gaps=(1024, 64, 1536, 8), tokens=(2, 3, 8, 33), cpu_tokens=(2, 3)),
            weight=0.5,
            text="`values` is taken by its row stride, as a slice of a wider projection.",
            sent_by="SGLang's `_compute_kv_to_cache`, which slices the fused projection",
        ),
        "no-tokens": Cases(Batches(tokens=(0,), cpu_tokens=(0,)), weight=0.125),
        "reused-buffers": Cases(CHANGING, weight=0.5),
        "current-stream": Cases(ORDINARY, weight=0.125),
        "graph-replay": Cases(CHANGING, weight=0.5),
        "repeatable": Cases(ORDINARY, weight=0.25),
        "replay-bits": Cases(TWO_STEPS, weight=0.25),
        "independent-rows": Cases(TWO_STEPS, weight=0.25),
    },
    EVERY_WRITER,
)


# Values

values = rule(
    "store.values",
    "required",
    f"""Each named slot decodes to its token's values, rounded to the nearest, in every format.

    Sent by {EVERY_WRITER}.
    """,
    cases=ORDINARY,
    pinned=ORDINARY.simplest,
    weight=2,
)

magnitudes = rule(
    "store.magnitudes",
    "required",
    f"""So do groups of any size from 2^-31 to 2^13, and values far below their group's largest.

    Sent by {EVERY_WRITER}.
    """,
    cases=Batches(("spread", "spread", "ordinary"), SERVED_EXPONENTS, fused="gently"),
    weight=1.5,
)

extreme_magnitudes = rule(
    "store.extreme-magnitudes",
    "hardened",
    "So do values from bf16's subnormals up to 2^119. A subnormal may count as 0.",
    cases=Batches(
        ("spread", "edges"),
        (20, EXPONENTS[-1], 64, -126, *EXPONENTS[::5]),
        fused="gently",
    ),
    needs=[allows("extreme_values")],
)

EDGES = Batches(("edges",), range(-4, 11), tokens=(8, 17, 33), cpu_tokens=(4, 6), fused="gently")
scale_edges = rule(
    "store.scale-edges",
    "required",
    f"""A group whose largest value is at, or just above, the largest element times 2^n stays
    finite, and within half a step.

    Sent by {EVERY_WRITER}.
    """,
    cases=EDGES,
    pinned=EDGES.simplest,
)

rounding = rule(
    "store.rounding",
    "required",
    f"""A value beside a tie goes to the nearer element, subnormals too. A tie may go either way.

    Sent by {EVERY_WRITER}.
    """,
    cases=Batches(("ties",), (0, 4, -1, 8), fused="gently"),
)

ZEROS = Batches(("zeros",), cpu_tokens=(4, 6), tokens=(4, 8, 17), fused="gently")
zeros = rule(
    "store.zeros",
    "required",
    """A group of zeros, or a token of them, has a finite scale and decodes to 0.

    Sent by SGLang's `_compute_kv_to_cache`, whose padding rows can be zeros. Every writer of both
    engines floors its scale for such a group.
    """,
    cases=ZEROS,
    pinned=ZEROS.simplest,
)

TINY = Batches(("tiny-negatives",), cpu_tokens=(2, 3), fused="gently")
tiny_negatives = rule(
    "store.tiny-negatives",
    "required",
    f"""A negative value that rounds to 0 decodes to 0. In FNUZ, the code of -0 is NaN.

    Sent by {EVERY_WRITER}, and on gfx942 in FNUZ.
    """,
    cases=TINY,
    pinned=TINY.simplest,
)


# What is fused

norm = rule(
    "store.norm",
    "required",
    """With `norm_weight`, a token is first divided by the root of its mean square plus `epsilon`,
    and multiplied by the weight.

    Sent by SGLang's `_compute_kv_to_cache` and vLLM's `_produce_k`.
    """,
    cases=Batches(
        ("ordinary", "spread", "zeros"),
        (0, -10, -9, -12, 6, 12, -33, -36, 30),
        features=("norm_weight",),
    ),
    needs=[feature("norm_weight")],
)

rope = rule(
    "store.rope",
    "required",
    f"""With `cos_sin`, the last 64 channels then turn in interleaved pairs, by the position.

    Sent by {EVERY_WRITER}.
    """,
    cases=Batches(("ordinary", "spread"), features=("cos_sin",)),
    needs=[feature("cos_sin")],
)

late_positions = rule(
    "store.late-positions",
    "required",
    f"""Positions up to 1,048,575 are right. On a CPU they reach 131,071.

    Sent by {EVERY_WRITER}, at the longest context.
    """,
    cases=Batches(features=("cos_sin",), late=True),
    needs=[feature("cos_sin")],
    weight=0.125,
)

ratio = rule(
    "store.ratio",
    "required",
    """A token that ends a group of `ratio` turns by the position of the group's first.

    The others have no slot.

    Sent by vLLM's `insert_cache` and SGLang's `_forward_compress_all_in_one`.
    """,
    cases=Batches(features=("cos_sin",), above_ratio_1=True, padding="at-times"),
    needs=[limits.some_ratio],
    weight=0.5,
)

hadamard = rule(
    "store.hadamard",
    "required",
    """With `hadamard`, a key is last multiplied by the orthonormal Hadamard matrix of 128.

    Sent by SGLang's `_forward_compress_all_in_one`, for V4's indexer.
    """,
    cases=Batches(("ordinary", "spread"), features=("hadamard",)),
    needs=[limits.rotated_keys],
    weight=0.5,
)


# Slots and pages

ENDS = Batches(orders=("ends", "run"), cpu_tokens=(4, 2, 5, 9))
slots = rule(
    "store.slots",
    "required",
    f"""Each record lands where its format puts it: at the ends of a page and of the pool too.

    Sent by {EVERY_WRITER}.
    """,
    cases=ENDS,
    pinned=ENDS.simplest,
)

APART = Batches(orders=("ends", "run"), cpu_tokens=(2, 3), page_gaps=(4096, 1, 40000))
page_stride = rule(
    "store.page-stride",
    "required",
    """The cache is a view, taken by its page stride and its storage offset.

    What lies before it and between its pages belongs to other layers.

    Sent by vLLM's `_fused_qnorm_rope_kv_insert`, whose layers share one allocation.
    """,
    cases=APART,
    pinned=APART.simplest,
    needs=[allows("padded_pages")],
    weight=0.5,
)

NO_SLOT = Batches(padding="no-slot", cpu_tokens=(2, 1, 4))
no_slot = rule(
    "store.no-slot",
    "required",
    """A token whose slot is -1 changes no byte, whatever its values are.

    Sent by vLLM's `_fused_qnorm_rope_kv_insert`, for the tokens that pad a graph.
    """,
    cases=NO_SLOT,
    pinned=NO_SLOT.simplest,
    needs=[allows("negative_slots")],
)

dummy_slot = rule(
    "store.dummy-slot",
    "required",
    """Tokens that hold NaN and all name slot 0 spoil no other record. That one is free.

    Sent by SGLang's `_low_ratio_compress_torch` and `_compute_kv_to_cache`, for padding.
    """,
    cases=Batches(padding="dummy-slot", tokens=(3, 5, 8, 17, 64), cpu_tokens=(4, 3, 5)),
)

FAR = Batches(far=True, orders=("ends", "run"), tokens=(2, 3, 8), cpu_tokens=(2, 3))


huge_offsets = rule(
    "store.huge-offsets",
    "required",
    """Pages that lie 4 GiB into their cache, where a 32-bit offset has wrapped, are right.

    Sent by vLLM's `_fused_qnorm_rope_kv_insert`, whose caches share one pool of tens of GiB.
    """,
    run=on_rationed_memory,
    cases=FAR,
    pinned=page_1994(FAR),
    needs=[allows("huge_caches")],
    weight=0.25,
)


prefill_tokens = rule(
    "store.prefill-tokens",
    "required",
    f"""A chunk of thousands of tokens, for which engines change kernel, is right.

    Sent by {EVERY_WRITER}, in prefill.
    """,
    run=at_full_size,
    cases=Batches(
        ("ordinary", "edges"),
        tokens=(4099, 2048, 4096, 1025, 8192),
        cpu_tokens=(1025,),
        soak_tokens=(16384, 1023, 2047),
        padding="at-times",
    ),
    needs=[rows_over(256)],
    weight=0.125,
)


# Claims

spare_rows = rule(
    "store.spare-rows",
    "claimed",
    "`slots` gives the number of tokens. `values` and `positions` may have more rows.",
    cases=Batches(spare_rows=(1, 3, 30), cpu_tokens=(1, 2)),
    needs=[claims("spare_rows")],
    weight=0.25,
)


@clause(
    "store.canonical",
    "claimed",
    cases=Batches(
        ("ties", "edges", "spread", "zeros"), (0, 4, -3, -10, -14, 9), fused="if-required"
    ),
    needs=[claims("canonical"), limits.exact_values],
)
def canonical(store: Trial[StoreCase, Stored]) -> None:
    """The bytes are the canonical ones: the least scale that fits, and ties to even."""
    for result in store.eager():
        result.expect_ties_to("even")
