"""The MoE router.

An expert's score is `sqrt(softplus(logit))`, and its key is the score plus the bias. Each row takes
the `top_k` experts with the largest keys, in any order. Their weights are their scores over the
sum of those scores, times `scale`. With a hash table, the experts are those that it lists for the
row's token, and the bias plays no part. Shared experts follow in columns of their own, with the ids
from the number of experts on, and weight 1.

Ids and weights are checked against the rounding interval of an honest fp32 router, and packed words
exactly. No input may be written.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.router import KERNEL, limits, rows
from pytest_dsv4.contracts.router.cases import RouterCase, Row, Step
from pytest_dsv4.contracts.router.strategies import (
    ANY_BIAS,
    BENIGN,
    CHANGING,
    EVEN_BIASES,
    SIX_TWO_EIGHT,
    STANDARD_CASES,
    TIE_HEAVY,
    TIES,
    Batches,
    by_hash,
    examples,
    hashed,
    v4,
)
from pytest_dsv4.contracts.standard import (
    at_full_size,
    by_the_tie_rule,
    each_matches,
    in_a_graph,
    right,
    rule,
    standard_clauses,
)
from pytest_dsv4.core.clauses import allows, claims, clause, feature, gpu, graphs, rows_over

if TYPE_CHECKING:
    from pytest_dsv4.contracts.router.oracle import Routing
    from pytest_dsv4.contracts.trial import Trial

STANDARD = standard_clauses(
    KERNEL, STANDARD_CASES, "vLLM's `fused_topk_bias` and SGLang's `select_experts`"
)

HALFWAY_SCALE = 1.505859375  # a third of it, and a sixth, lie halfway between two bf16 values
FOUR_ROWS = v4(Row("noise", 2), count=4)


# Scores and bias


top_experts = rule(
    "router.top-experts",
    "required",
    """Each row takes the experts with the largest keys.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, in every scored layer.
    """,
    cases=Batches(one_of(BENIGN, rows.sunken), any_features=True, hashed=False),
    pinned=examples(v4(Row("noise", 2), count=6)),
    needs=[limits.by_score],
)

weights = rule(
    "router.weights",
    "required",
    """The weights are the scores over their sum, times the scale, as accurate as fp32 allows.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, in every layer.
    """,
    cases=Batches(BENIGN, ("zero",), scales=(1.5, 2.5, 1.0, 0.3)),
)

bias = rule(
    "router.bias",
    "required",
    """The bias steers which experts are taken, and never reaches their weights.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, in every scored layer.
    """,
    cases=Batches(rows.small, ("noise", "steps", "negative")),
    pinned=examples(v4(Row("noise", 2), bias="noise")),
    needs=[limits.by_score],
)

bias_precision = rule(
    "router.bias-precision",
    "required",
    """An fp32 bias counts in full. Between 6.8 and 7.1, bf16 has only ten values.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, which keep the bias in fp32.
    """,
    cases=Batches(one_of(rows.few_values, rows.small), ("narrow",)),
    pinned=examples(v4(Row("few"), bias="narrow")),
    needs=[limits.by_score, limits.float32_bias],
)

ties = rule(
    "router.ties",
    "required",
    """When keys tie, each slot still gets an expert of its own, and no better one is left.

    Sent by SGLang's `select_experts` on ROCm, whose logits are bf16.
    """,
    cases=Batches(TIES, EVEN_BIASES, any_features=True, hashed=False),
    pinned=examples(v4(Row("tied", band=384)), v4(Row("tied", above=5, band=2))),
    weight=1.5,
    needs=[limits.by_score],
)

bias_ties = rule(
    "router.bias-ties",
    "required",
    """When only the bias makes keys tie, each expert that is taken has its own score's weight.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`: adding the bias rounds distinct
    scores to one key.
    """,
    cases=Batches(rows.evened_by_bias, ("offset",), beside=rows.evened_by_bias),
    pinned=examples(v4(Row("offset", above=5, band=2), bias="offset")),
    weight=0.5,
    needs=[limits.by_score],
)

near_ties = rule(
    "router.near-ties",
    "required",
    """Keys that differ by more than their rounding are told apart.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`: among 384 experts some keys
    always lie close.
    """,
    cases=Batches(rows.near_ties, ("zero", "zero", "constant")),
    pinned=examples(*(v4(Row("near", 1, 3, 8, ulps), count=4) for ulps in (1, 128))),
    weight=1.5,
    needs=[limits.by_score],
)

bfloat16 = rule(
    "router.bfloat16",
    "required",
    """With bf16 logits or a bf16 bias, the arithmetic is still that of fp32.

    Sent by SGLang's `select_experts` on ROCm.
    """,
    cases=Batches(TIE_HEAVY, ANY_BIAS, bfloat16=True),
    pinned=examples(replace(v4(Row("noise", 2), count=6), dtype="bfloat16")),
    needs=[limits.bfloat16],
)

low_logits = rule(
    "router.low-logits",
    "required",
    """Rows far below 0 keep their order and their weights, where `log(1 + exp(x))` loses both.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, which do not bound a logit.
    SGLang changed its softplus after a report from serving.
    """,
    cases=Batches(rows.low, ("zero", "zero", "noise")),
    pinned=examples(v4(Row("ramp", -21, 8)), RouterCase(1, 4, 2, (Step((Row("ramp", -21, 4),)),))),
)

magnitudes = rule(
    "router.magnitudes",
    "required",
    """Rows at each level from -12 to 80 are right, even if only as `log(1 + exp(x))` makes them.

    So a router that fails `router.low-logits` is still checked where its scores sum to under 1.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, which do not bound a logit.
    """,
    cases=Batches(rows.of_any_size, plain_softplus=True),
)

high_logits = rule(
    "router.high-logits",
    "hardened",
    "Logits above 88.7, where `exp(x)` overflows, give finite and accurate weights.",
    cases=Batches(one_of(rows.high, rows.high, rows.finite_extremes)),
    pinned=examples(v4(Row("spike", 90, band=1))),
)

vanishing_scores = rule(
    "router.vanishing-scores",
    "hardened",
    "When every score underflows, the weights lie between 0 and the scale, and are not NaN.",
    cases=Batches(rows.vanishing),
    pinned=examples(v4(Row("ramp", -120, 8))),
    weight=0.5,
)

infinite_logits = rule(
    "router.infinite-logits",
    "hardened",
    "A logit of -inf scores 0. One of +inf is taken first, and its row's weights are free.",
    cases=Batches(rows.infinite),
    pinned=examples(v4(Row("minus-inf", band=382)), v4(Row("plus-inf", band=1))),
    needs=[allows("non_finite")],
)

nan_logits = rule(
    "router.nan-logits",
    "hardened",
    "A row with NaN holds distinct experts that exist. The other rows stay right.",
    cases=Batches(rows.with_nan, any_features=True),
    pinned=examples(v4(Row("nan", band=384), Row("noise", 2), count=4)),
    needs=[allows("non_finite")],
)

extreme_bias = rule(
    "router.extreme-bias",
    "hardened",
    "A finite bias of any size orders the experts, and beats any filler.",
    cases=Batches(BENIGN, ("lowest", "huge", "lowest")),
    needs=[limits.by_score],
)

non_finite_bias = rule(
    "router.non-finite-bias",
    "hardened",
    "An infinite bias ranks as infinite. With NaN, rows hold distinct experts that exist.",
    cases=Batches(BENIGN, ("minus-inf", "nan", "plus-inf", "minus-inf")),
    needs=[limits.by_score, allows("non_finite")],
    weight=1.5,
)


# Hash routing


hash_routing = rule(
    "router.hash",
    "required",
    """With a hash table, a row takes its token's experts, and weighs them by their own scores.

    Sent by vLLM's `fused_topk_bias` and SGLang's `HashTopK`, in V4's first layers.
    """,
    cases=Batches(BENIGN, ("noise",), hashed=True, any_features=True),
    needs=[feature("hash_table")],
    weight=0.5,
)

hash_low_logits = rule(
    "router.hash-low-logits",
    "required",
    """Listed experts whose logits lie far below 0 keep their weights.

    Sent by vLLM's `fused_topk_bias` and SGLang's `HashTopK`: the table takes no heed of a logit.
    """,
    cases=Batches(rows.low, hashed=True),
    pinned=examples(*by_hash(v4(Row("ramp", -21, 8)))),
    needs=[limits.by_both],
    weight=0.5,
)

hash_floor = rule(
    "router.hash-floor",
    "hardened",
    "When the score of every listed expert underflows, the weights are not NaN.",
    cases=Batches(one_of(rows.vanishing, rows.mostly_vanishing), hashed=True),
    pinned=examples(*by_hash(v4(Row("tied", -200, band=384)))),
    needs=[feature("hash_table")],
    weight=0.5,
)

mixed_indices = rule(
    "router.mixed-indices",
    "required",
    """The token ids may be int64 and the hash table int32, or the reverse.

    Sent by SGLang's `HashTopK`, whose token ids are int64 and whose table is int32.
    """,
    cases=Batches(BENIGN, hashed=True, mixed=True, any_features=True),
    pinned=examples(hashed(FOUR_ROWS, "int64", "int32"), hashed(FOUR_ROWS, "int32", "int64")),
    needs=[feature("hash_table"), limits.mixed_indices],
)

wild_token_ids = rule(
    "router.wild-token-ids",
    "hardened",
    """A padded row's token id may be anything, and nothing outside the hash table is read for it.

    To mask the row afterwards is not enough.
    """,
    cases=Batches(BENIGN, padded=True, hashed=True, wild=True, any_features=True),
    pinned=examples(
        *(
            replace(case, padding_tokens=(-1, case.vocabulary, 2**28, -(2**28)))
            for case in by_hash(v4(Row("noise", 2), count=6, live=2))
        )
    ),
    needs=[feature("hash_table"), feature("live_rows")],
)


# Shared experts


shared_experts = rule(
    "router.shared-experts",
    "required",
    """The last column holds the shared expert, with weight 1. Its id is the number of experts.

    Sent by SGLang's `select_experts` and `HashTopK` with `--enforce-shared-experts-fusion`.
    """,
    cases=Batches(
        TIE_HEAVY,
        ANY_BIAS,
        row_counts=(1, 2, 6, 8, 9, 17, 64, 257, 4096),
        cpu_row_counts=(1, 2, 3, 6, 9, 35),
        shared=True,
        any_features=True,
    ),
    pinned=examples(FOUR_ROWS, *by_hash(FOUR_ROWS), shared=True),
    needs=[limits.shared],
)

shared_padding = rule(
    "router.shared-padding",
    "required",
    """A padded row has no shared expert, and has it again in the next call in which it is live.

    Sent by SGLang's `select_experts`, with shared experts fused and expert parallelism.
    """,
    cases=Batches(BENIGN, steps=(2, 3), padded=True, shared=True, any_features=True),
    pinned=examples(SIX_TWO_EIGHT, *by_hash(SIX_TWO_EIGHT), shared=True),
    needs=[limits.shared, feature("live_rows")],
    weight=0.75,
)

shared_replay = rule(
    "router.shared-replay",
    "required",
    """The shared expert's column is right on every replay of a graph.

    Sent by SGLang's `select_experts` and `HashTopK` with shared experts fused, in decode.
    """,
    run=in_a_graph,
    cases=Batches(BENIGN, steps=(2, 3), shared=True, any_features=True),
    pinned=examples(SIX_TWO_EIGHT, shared=True),
    needs=[limits.shared, graphs],
    weight=0.75,
)

shared_no_rows = rule(
    "router.shared-no-rows",
    "hardened",
    "The result for a batch of no rows has the shared expert's column too.",
    cases=Batches(rows.small, row_counts=(0,), cpu_row_counts=(0,), shared=True, any_features=True),
    pinned=examples(v4(Row(), count=0), shared=True),
    needs=[limits.shared, allows("empty_batches")],
    weight=0.25,
)

shared_weight = rule(
    "router.shared-weight",
    "hardened",
    "The shared expert keeps its weight when every routed score underflows.",
    cases=Batches(rows.vanishing, shared=True, any_features=True),
    pinned=examples(v4(Row("tied", -200, band=384)), shared=True),
    needs=[limits.shared],
    weight=0.5,
)


# Batches and buffers


odd_experts = rule(
    "router.odd-experts",
    "hardened",
    "With an odd number of experts, none is lost, and no lane past the last is taken.",
    cases=Batches(one_of(rows.small, TIES), ("negative", "zero", "noise"), odd=True),
    needs=[limits.odd_experts],
)

many_rows = rule(
    "router.many-rows",
    "required",
    """Batches as large as a prefill's are right, to the last row.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, in prefill.
    """,
    cases=Batches(
        TIE_HEAVY,
        row_counts=(129, 513, 1000, 2049, 4095, 4096, 4096),
        cpu_row_counts=(35, 66),
        any_features=True,
    ),
    needs=[rows_over(32)],
    weight=0.125,
)

prefill_rows = rule(
    "router.prefill-rows",
    "required",
    """So are those of more than 4,096 rows, up to the largest chunk that engines prefill.

    Sent by vLLM's `fused_topk_bias`, which gets up to 16,384 rows.
    """,
    run=at_full_size,
    cases=Batches(
        TIE_HEAVY,
        row_counts=(16384, 4097, 8192, 16383),
        cpu_row_counts=(8193,),
        any_features=True,
        wide=True,
    ),
    needs=[rows_over(4096)],
    weight=0.05,
)

padded_rows = rule(
    "router.padded-rows",
    "required",
    """Rows from `live_rows` on have ids -1 and weights 0, whatever they hold, even NaN.

    Sent by vLLM's `fused_topk_bias` in a graph, and SGLang's `select_experts` with expert
    parallelism.
    """,
    cases=Batches(TIE_HEAVY, padded=True, any_features=True),
    pinned=examples(replace(v4(Row("noise", 2), count=8, live=6), nan_padding=True)),
    needs=[feature("live_rows")],
    weight=1.5,
)

packed = rule(
    "router.packed",
    "required",
    """A word is `(id << 16) | bf16_bits(weight)`, rounded to nearest even.

    A padded row's is 0xffff0000.

    Sent by SGLang's `select_experts`, for V4.1.
    """,
    cases=Batches(
        one_of(rows.all_equal, BENIGN),
        scales=(HALFWAY_SCALE, HALFWAY_SCALE, 2.5),
        packed=True,
        any_features=True,
    ),
    pinned=examples(replace(v4(Row("noise", 2), count=8, live=6), packed=True)),
    needs=[feature("packed")],
    weight=2,
)


# PDL

# Stale data is all equal, so it must not give the same result.
UNEQUAL = Batches(rows.small, ("noise",), steps=(2, 3), any_features=True)


def behind_an_early_release(router: Trial[RouterCase, Routing], bias: bool) -> Iterable[Routing]:
    return router.given(pdl=True).replayed(late=("logits", "bias") if bias else ("logits",))


@clause("router.pdl-wait", "required", cases=UNEQUAL, needs=[gpu, graphs], weight=0.5)
def pdl_wait(router: Trial[RouterCase, Routing]) -> None:
    """The logits are not read before the kernel that writes them has ended, even under PDL.

    Sent by SGLang's `DeepseekV2MoE`, whose gate runs just before the router.
    """
    right(behind_an_early_release(router, bias=False))


# Claims


@clause(
    "router.pdl-bias",
    "claimed",
    cases=UNEQUAL,
    needs=[limits.by_score, claims("produced_bias"), gpu, graphs],
    weight=0.5,
)
def pdl_bias(router: Trial[RouterCase, Routing]) -> None:
    """Nor is the bias, so the kernel just before may write it."""
    right(behind_an_early_release(router, bias=True))


tie_rule = rule(
    "router.tie-rule",
    "claimed",
    "Of equal experts at the last rank, those with the lowest (or highest) ids are taken.",
    run=by_the_tie_rule,
    cases=Batches(TIES, EVEN_BIASES, any_dtypes=True),
    pinned=examples(v4(Row("tied", band=384)), replace(v4(Row("noise", 2)), dtype="bfloat16")),
    needs=[limits.by_score, claims("ties")],
)

bias_tie_rule = rule(
    "router.bias-tie-rule",
    "claimed",
    "The tie rule holds too where only the bias makes the fp32 keys equal.",
    run=by_the_tie_rule,
    cases=Batches(rows.evened_by_bias, ("far-offset",), beside=rows.evened_by_bias),
    pinned=examples(v4(Row("offset", above=5, band=2), bias="far-offset", count=8)),
    needs=[limits.by_score, claims("ties")],
)


@clause(
    "router.pdl-bits",
    "claimed",
    cases=CHANGING,
    pinned=examples(SIX_TWO_EIGHT),
    needs=[claims("repeatable"), feature("pdl"), gpu, graphs],
    weight=0.5,
)
def pdl_bits(router: Trial[RouterCase, Routing]) -> None:
    """PDL and ordinary launches, eager or replayed, agree in every bit."""
    ordinary = right(router.given(pdl=False).eager())
    how = "in an ordinary eager launch"
    each_matches(router.replayed(), ordinary, how)
    each_matches(router.given(pdl=True).eager(), ordinary, how)
    each_matches(behind_an_early_release(router, router.keywords.produced_bias), ordinary, how)
