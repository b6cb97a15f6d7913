"""The compressor.

Each `ratio` tokens of a request make one entry: for each channel, a softmax over
`gate + position_bias` weighs `kv`; then RMSNorm, and RoPE at the group's first position. At ratio 4
the first halves of the group before join the second halves of this one.

A case is a history of batches, and every clause applies one rule to each step: an entry equals the
one that its request's accepted tokens give. The clauses differ in the histories that they send.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from hypothesis import strategies as st

from pytest_dsv4.contracts.compress import KERNEL, limits
from pytest_dsv4.contracts.compress.cases import Chunk, CompressCase, Step
from pytest_dsv4.contracts.compress.strategies import Histories, examples
from pytest_dsv4.contracts.conditioned import Loaded
from pytest_dsv4.contracts.drawing import drawn, sweep
from pytest_dsv4.contracts.standard import (
    Cases,
    each_matches,
    in_a_graph,
    on_rationed_memory,
    right,
    rule,
    standard_clauses,
)
from pytest_dsv4.core.clauses import Scope, allows, claims, feature, graphs

if TYPE_CHECKING:
    from pytest_dsv4.contracts.compress.oracle import Compressed
    from pytest_dsv4.contracts.trial import Trial

_BOTH = "vLLM's `DeepseekCompressor` and SGLang's `DeepseekV4AttnBackend`"
_STATEFUL = (4, 128, 2)

WHOLE = Histories(steps=(0, 0), requests=(1, 2), gpu_requests=(), reaches=(8, 20))
SHORT = Histories(("decode", "verify"), (1, 2), requests=(1, 2), gpu_reaches=())
SERVING = Histories(
    ("verify", "decode", "verify", "decode", "prefill"),
    (3, 7),
    requests=(2, 3),
    turnover=(False, True),
    buckets=(0, 1, 5),
)


def prefill(*tokens: int, new: bool = False, padding: int = 0) -> Step:
    chunks = (Chunk(place, count, new=new) for place, count in enumerate(tokens))
    return Step("prefill", tuple(chunks), padding)


def decode(*places: int) -> Step:
    return Step("decode", tuple(Chunk(place, 1) for place in places))


# One entry


entry = rule(
    "compress.entry",
    "required",
    f"""An entry is its group's softmax-weighted sum, normalised, and turned at its first position.

    Sent by {_BOTH}, in every compressed layer.
    """,
    cases=WHOLE,
    weight=0.5,
)

first_group = rule(
    "compress.first-group",
    "required",
    f"""At ratio 4 an entry takes halves of two groups, but a request's first has only its own.

    Sent by {_BOTH}, for every request.
    """,
    cases=replace(WHOLE, ratios=(4,), reaches=(8, 20), shifts=(0, -1), requests=(1, 2, 3)),
    needs=[limits.some_ratio(4)],
    weight=0.25,
)

large_gates = rule(
    "compress.large-gates",
    "required",
    f"""Gates far above or below 0, or far apart, neither overflow nor vanish.

    Sent by {_BOTH}, which do not bound a gate.
    """,
    cases=replace(SHORT, ratios=_STATEFUL, sharpness=(0, 5, 7), shifts=(1, -1)),
    needs=[limits.some_ratio(*_STATEFUL)],
    weight=0.375,
)

magnitudes = rule(
    "compress.magnitudes",
    "required",
    f"""The norm has its epsilon: zeros are right, and values of each size from 2^-19 to 2^14.

    Sent by {_BOTH}, which do not bound `kv`.
    """,
    cases=replace(
        WHOLE,
        values=("ordinary", "tiny", "zeros", "ordinary"),
        exponents=sweep(-12, 12),
        sharpness=sweep(-8, 7),
        reaches=(0, 8),
    ),
    weight=0.625,
)


# Histories


chunked_prefill = rule(
    "compress.chunked-prefill",
    "required",
    f"""Wherever a prompt is cut, within a group or many groups on, its entries are the same.

    Sent by {_BOTH}, for a prompt that passes a step's budget.
    """,
    cases=Histories(steps=(2, 5), reaches=(0, 8, 4, 20, 0, 40), requests=(1, 2)),
    pinned=examples(*(prefill(tokens) for tokens in (1, 2, 1, 3, 120, 1, 3, 126))),
    weight=0.75,
)

long_chunks = rule(
    "compress.long-chunks",
    "required",
    f"""A chunk of thousands of tokens gives every entry, and leaves its last tokens for the next.

    Sent by {_BOTH}, whose steps hold up to 16,384 tokens.
    """,
    cases=Histories(
        ("prefill", "decode"),
        (1, 1),
        requests=(1,),
        gpu_requests=(2,),
        reaches=(300,),
        gpu_reaches=(1020, 2044, 4100, 8188),
        soak_reaches=(16380,),
    ),
    weight=0.2,
)

decoding = rule(
    "compress.decode",
    "required",
    f"""Token by token, up to a boundary and past it, the entries are the same.

    Sent by {_BOTH}, in every decode step.
    """,
    cases=Histories(("decode",), (4, 12), requests=(1, 2), reaches=(0, 4, 8)),
    weight=0.5,
)

rejected_drafts = rule(
    "compress.rejected-drafts",
    "required",
    f"""A rejected draft leaves no trace, and takes away nothing that was accepted.

    Sent by {_BOTH}, under speculative decoding.
    """,
    cases=Histories(
        ("verify",),
        (1, 4),
        requests=(1, 3, 2, 3, 3),
        ends=(-2, -3, -2, -5, -1, -3, -2, 1),
        ratios=_STATEFUL,
    ),
    pinned=examples(
        prefill(123),
        Step("verify", (Chunk(0, 6, rejected=3),)),
        *[decode(0)] * 7,
        next_n=6,
    ),
    needs=[limits.drafts],
)

interleaved = rule(
    "compress.interleaved",
    "required",
    f"""Each request is as if alone, whichever rows it has in a batch and whichever steps it misses.

    Sent by {_BOTH}, whose schedulers reorder a batch.
    """,
    cases=Histories(("decode", "prefill", "verify"), (2, 5), requests=(2, 3), ratios=_STATEFUL),
    pinned=examples(prefill(126, 125), decode(1, 0), decode(1), decode(0, 1), max_requests=2),
    needs=[limits.requests_over(1)],
    weight=0.5,
)

mixed_batches = rule(
    "compress.mixed-batches",
    "required",
    """One batch holds decodes, drafts of unequal number, and prefill chunks.

    Sent by vLLM's `Scheduler`, in any step with a prefill, and by SGLang's ragged verification.
    """,
    cases=Histories(("mixed",), (2, 4), requests=(3, 2), turnover=(False, True), buckets=(0, 3)),
    needs=[limits.requests_over(1)],
    weight=0.625,
)

padding = rule(
    "compress.padding",
    "required",
    f"""A padding token changes no request's state, and completes no entry.

    Sent by {_BOTH}, which pad a batch to a graph's size.
    """,
    cases=Histories(("decode", "verify"), (1, 4), buckets=(1, 2, 9), gpu_buckets=(64,)),
    weight=0.5,
)

many_requests = rule(
    "compress.many-requests",
    "required",
    f"""Hundreds of requests each keep a state of their own.

    Sent by {_BOTH}, under load.
    """,
    cases=Histories(
        ("decode", "verify"),
        (1, 2),
        requests=(40,),
        gpu_requests=(65, 130, 257),
        soak_requests=(1024,),
        reaches=(0,),
        gpu_reaches=(4,),
        ratios=_STATEFUL,
    ),
    needs=[limits.requests_over(32)],
    weight=0.2,
)

prefill_graphs = rule(
    "compress.prefill-graphs",
    "required",
    """A prefill that is replayed in a far larger bucket counts its real tokens only.

    Sent by SGLang's `DeepseekV4AttnBackend.init_forward_metadata_prefill`, under prefill graphs.
    """,
    run=in_a_graph,
    cases=Histories(
        ("prefill", "prefill", "decode"),
        (1, 3),
        requests=(1, 2),
        buckets=(10, 50),
        gpu_buckets=(2040,),
        prefill_graphs=True,
    ),
    pinned=examples(
        prefill(6, padding=2042), Step("prefill", (Chunk(0, 122),)), prefill_graphs=True
    ),
    needs=[graphs, allows("prefill_graphs")],
    weight=0.375,
)


# The cache


stored = rule(
    "compress.stored",
    "required",
    f"""An entry's slot holds it, rounded once, in each format, page size and page stride.

    Sent by {_BOTH}, in every compressed layer.
    """,
    cases=replace(WHOLE, cached=True),
    needs=[feature("cache")],
    weight=0.5,
)

no_slot = rule(
    "compress.no-slot",
    "required",
    """A token whose slot is -1 changes no byte of the cache, and a live one still joins the state.

    Sent by vLLM's `get_compressed_slot_mapping`: for a token within a group, for padding, and for a
    token that is replayed after a prefix hit.
    """,
    cases=Histories(
        ("prefill", "decode"), (1, 2), requests=(1, 2), buckets=(1, 0), cached=True, replayed=True
    ),
    pinned=examples(prefill(131, padding=1), cached=True),
    needs=[feature("cache")],
    weight=0.375,
)


huge_offsets = rule(
    "compress.huge-offsets",
    "required",
    """An entry whose page lies 4 GiB into the cache is stored there.

    Sent by vLLM's `DeepseekCompressor`, whose pages lie among those of every other layer.
    """,
    run=on_rationed_memory,
    cases=replace(WHOLE, cached=True, far=True, reaches=(8,), gpu_reaches=()),
    needs=[feature("cache"), allows("huge_caches")],
    weight=0.1,
)


# The standard clauses, where a history makes them differ


def _twice(trial: Trial[CompressCase, Compressed]) -> None:
    first = right(trial.eager())
    each_matches(trial.eager(), first, "the first time")


def _beside_other_values(trial: Trial[CompressCase, Compressed]) -> None:
    case, first = trial.case, right(trial.eager())
    again = trial.on(replace(case, others=case.others + 1)).eager()
    for result, earlier, step in zip(again, first, case.steps, strict=True):
        result.expect_right()
        row = 0
        for chunk in step.chunks:
            if chunk.place == 0:
                rows = slice(row, row + chunk.tokens)
                result.expect_same_bits(earlier, "beside other requests", rows)
            row += chunk.tokens


def _with_an_idle_step(scope: Scope) -> st.SearchStrategy[CompressCase]:
    def idling(case: CompressCase) -> CompressCase:
        first, *rest = case.steps
        return replace(case, steps=(first, Step(rest[0].phase, ()), *rest))

    cases = SHORT(scope)
    return drawn(lambda drawing: idling(drawing.draw(cases)))


STANDARD = standard_clauses(
    KERNEL,
    {
        "reused-buffers": Cases(
            Histories(
                ("prefill", "prefill", "verify"),
                (2, 5),
                requests=(2, 3, 1),
                reaches=(20, 8, 20, 0),  # long enough to dirty a whole ring
                turnover=(True, False),
                ratios=_STATEFUL,
            ),
            examples(prefill(130), prefill(127, new=True), decode(0)),
            name="reused-place",
            text="A request that takes a finished one's place sees nothing of it.",
            weight=0.75,
        ),
        "strides": Cases(
            replace(SHORT, strided=True),
            weight=0.25,
            sent_by="vLLM's `DeepseekCompressor.forward`, which splits one projection in two",
        ),
        "no-tokens": Cases(_with_an_idle_step, weight=0.2),
        "leaves-inputs": Cases(replace(SHORT, buckets=(0, 2)), weight=0.2),
        "result-form": Cases(
            replace(WHOLE, plain=True, reaches=(8,)), weight=0.125, limits=[limits.returns_entries]
        ),
        "current-stream": Cases(SHORT, weight=0.05),
        "under-load": Cases(Loaded(SHORT, calls=1), weight=0.125),
        "graph-replay": Cases(SERVING, weight=0.5),
        "repeatable": Cases(
            SHORT,
            text="The same history gives the same entries, in every bit.",
            run=_twice,
            weight=0.2,
        ),
        "replay-bits": Cases(replace(SERVING, steps=(2, 4)), weight=0.2),
        "independent-rows": Cases(
            replace(SHORT, requests=(2, 3)),
            limits=[claims("independent_rows"), limits.requests_over(1)],
            text="What the other requests hold changes no bit of one request's entries.",
            run=_beside_other_values,
            weight=0.25,
        ),
    },
    _BOTH,
)
