"""The MoE router.

An expert's score is `sqrt(softplus(logit))`, and its key is the score plus the bias. Each row takes
the `top_k` experts with the largest keys, in any order. Their weights are their scores over the
sum of those scores, times `scale`.

Ids and weights are checked against the rounding interval of an honest fp32 router, and packed words
exactly. No input may be written.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.router import limits, rows
from pytest_dsv4.contracts.router.cases import Bias, RouterCase, Row, Step, Strides
from pytest_dsv4.contracts.router.strategies import BENIGN, Batches, examples
from pytest_dsv4.core.clauses import allows, claims, clause, feature, gpu, graphs, rows_over

if TYPE_CHECKING:
    from pytest_dsv4.contracts.router.oracle import Routing
    from pytest_dsv4.contracts.router.trial import RouterTrial

TIES = one_of(rows.tie_at_rank_k, rows.all_equal, rows.few_values, rows.tie_at_rank_k)
TIE_HEAVY = one_of(rows.small, TIES, rows.near_ties, BENIGN)
EVEN_BIASES: tuple[Bias, ...] = ("zero", "constant", "steps")
ANY_BIAS: tuple[Bias, ...] = ("noise", "zero", "steps", "narrow")
HALFWAY_SCALE = 1.505859375  # a third of it, and a sixth, lie halfway between two bf16 values


def v4(*palette: Row, bias: Bias = "zero", count: int = 1, live: int | None = None) -> RouterCase:
    return RouterCase(count, 384, 6, (Step(palette, bias, live=live),))


def every_step_is_right(router: RouterTrial) -> None:
    for routing in router.eager():
        routing.expect_right()


# Scores and bias


@clause(
    "router.top-experts",
    "required",
    cases=Batches(one_of(BENIGN, rows.sunken), any_features=True),
    pinned=examples(v4(Row("noise", 2), count=6)),
)
def top_experts(router: RouterTrial) -> None:
    """Each row takes the experts with the largest keys."""
    every_step_is_right(router)


@clause("router.weights", "required", cases=Batches(BENIGN, ("zero",), scales=(1.5, 2.5, 1.0, 0.3)))
def weights(router: RouterTrial) -> None:
    """The weights are the scores over their sum, times the scale, as accurate as fp32 allows."""
    every_step_is_right(router)


@clause(
    "router.bias",
    "required",
    cases=Batches(rows.small, ("noise", "steps", "negative")),
    pinned=examples(v4(Row("noise", 2), bias="noise")),
)
def bias(router: RouterTrial) -> None:
    """The bias steers which experts are taken, and never reaches their weights."""
    every_step_is_right(router)


@clause(
    "router.bias-precision",
    "required",
    cases=Batches(one_of(rows.few_values, rows.small), ("narrow",)),
    pinned=examples(v4(Row("few"), bias="narrow")),
    needs=[limits.float32_bias],
)
def bias_precision(router: RouterTrial) -> None:
    """An fp32 bias counts in full. Between 6.8 and 7.1, bf16 has only ten values."""
    every_step_is_right(router)


@clause(
    "router.ties",
    "required",
    cases=Batches(TIES, EVEN_BIASES, any_features=True),
    pinned=examples(v4(Row("tied", band=384)), v4(Row("tied", above=5, band=2))),
    weight=1.5,
)
def ties(router: RouterTrial) -> None:
    """When keys tie, each slot still gets an expert of its own, and no better one is left."""
    every_step_is_right(router)


@clause(
    "router.bias-ties",
    "required",
    cases=Batches(rows.evened_by_bias, ("offset",), beside=rows.evened_by_bias),
    pinned=examples(v4(Row("offset", above=5, band=2), bias="offset")),
    weight=0.5,
)
def bias_ties(router: RouterTrial) -> None:
    """When only the bias makes keys tie, each expert that is taken has its own score's weight."""
    every_step_is_right(router)


@clause(
    "router.near-ties",
    "required",
    cases=Batches(rows.near_ties, ("zero", "zero", "constant")),
    pinned=examples(*(v4(Row("near", 1, 3, 8, ulps), count=4) for ulps in (1, 128))),
    weight=1.5,
)
def near_ties(router: RouterTrial) -> None:
    """Keys that differ by more than their rounding are told apart."""
    every_step_is_right(router)


@clause(
    "router.bfloat16",
    "required",
    cases=Batches(TIE_HEAVY, ANY_BIAS, bfloat16=True),
    pinned=examples(replace(v4(Row("noise", 2), count=6), dtype="bfloat16")),
    needs=[limits.bfloat16],
)
def bfloat16(router: RouterTrial) -> None:
    """With bf16 logits or a bf16 bias, the arithmetic is still that of fp32."""
    every_step_is_right(router)


@clause(
    "router.low-logits",
    "hardened",
    cases=Batches(rows.low, ("zero", "zero", "noise")),
    pinned=examples(v4(Row("ramp", -21, 8)), RouterCase(1, 4, 2, (Step((Row("ramp", -21, 4),)),))),
)
def low_logits(router: RouterTrial) -> None:
    """Rows far below 0 keep their order and their weights, where `log(1 + exp(x))` loses both."""
    every_step_is_right(router)


@clause(
    "router.high-logits",
    "hardened",
    cases=Batches(one_of(rows.high, rows.high, rows.finite_extremes)),
    pinned=examples(v4(Row("spike", 90, band=1))),
)
def high_logits(router: RouterTrial) -> None:
    """Logits above 88.7, where `exp(x)` overflows, give finite and accurate weights."""
    every_step_is_right(router)


@clause(
    "router.vanishing-scores",
    "hardened",
    cases=Batches(rows.vanishing),
    pinned=examples(v4(Row("ramp", -120, 8))),
    weight=0.5,
)
def vanishing_scores(router: RouterTrial) -> None:
    """When every score underflows, the weights lie between 0 and the scale, and are not NaN."""
    every_step_is_right(router)


@clause(
    "router.infinite-logits",
    "hardened",
    cases=Batches(rows.infinite),
    pinned=examples(v4(Row("minus-inf", band=382)), v4(Row("plus-inf", band=1))),
    needs=[allows("non_finite")],
)
def infinite_logits(router: RouterTrial) -> None:
    """A logit of -inf scores 0. One of +inf is taken first, and its row's weights are free."""
    every_step_is_right(router)


@clause(
    "router.nan-logits",
    "hardened",
    cases=Batches(rows.with_nan, any_features=True),
    pinned=examples(v4(Row("nan", band=384), Row("noise", 2), count=4)),
    needs=[allows("non_finite")],
)
def nan_logits(router: RouterTrial) -> None:
    """A row with NaN holds distinct experts that exist. The other rows stay right."""
    every_step_is_right(router)


@clause("router.extreme-bias", "hardened", cases=Batches(BENIGN, ("lowest", "huge", "lowest")))
def extreme_bias(router: RouterTrial) -> None:
    """A finite bias of any size orders the experts, and beats any filler."""
    every_step_is_right(router)


@clause(
    "router.non-finite-bias",
    "hardened",
    cases=Batches(BENIGN, ("minus-inf", "nan", "plus-inf", "minus-inf")),
    needs=[allows("non_finite")],
    weight=1.5,
)
def non_finite_bias(router: RouterTrial) -> None:
    """An infinite bias ranks as infinite. With NaN, rows hold distinct experts that exist."""
    every_step_is_right(router)


# Batches and buffers


@clause(
    "router.odd-experts",
    "required",
    cases=Batches(one_of(rows.small, TIES), ("negative", "zero", "noise"), odd=True),
    needs=[limits.odd_experts],
)
def odd_experts(router: RouterTrial) -> None:
    """With an odd number of experts, none is lost, and no lane past the last is taken."""
    every_step_is_right(router)


@clause(
    "router.many-rows",
    "required",
    cases=Batches(
        TIE_HEAVY,
        row_counts=(129, 513, 1000, 2049, 4095, 4096, 4096),
        cpu_row_counts=(35, 66),
        any_features=True,
    ),
    needs=[rows_over(32)],
    weight=0.125,
)
def many_rows(router: RouterTrial) -> None:
    """Batches as large as a prefill's are right, to the last row."""
    every_step_is_right(router)


@clause(
    "router.no-rows",
    "required",
    cases=Batches(rows.small, row_counts=(0,), cpu_row_counts=(0,), any_features=True),
    needs=[allows("empty_batches")],
    weight=0.125,
)
def no_rows(router: RouterTrial) -> None:
    """A batch of no rows, as an idle rank has, gives results of no rows."""
    every_step_is_right(router)


@clause(
    "router.strides",
    "required",
    cases=Batches(
        rows.small, ("noise",), row_counts=(2, 6, 9, 33), cpu_row_counts=(2, 3), strided=True
    ),
    pinned=examples(replace(v4(Row("noise", 2), count=3), strides=Strides(row=512))),
    needs=[limits.strided],
    weight=1.5,
)
def strides(router: RouterTrial) -> None:
    """The logits, the bias and the packed output may each be a strided view."""
    every_step_is_right(router)


@clause("router.leaves-inputs", "required", cases=Batches(BENIGN, any_features=True), weight=0.5)
def leaves_inputs(router: RouterTrial) -> None:
    """Nothing is written but the results: no input, and nothing past the end of `packed`."""
    every_step_is_right(router)


@clause(
    "router.reused-buffers",
    "required",
    cases=Batches(rows.small, ("noise",), steps=(2, 3), any_features=True),
    weight=0.5,
)
def reused_buffers(router: RouterTrial) -> None:
    """A call is right whatever earlier calls read from the same buffers, the bias included."""
    every_step_is_right(router)


@clause(
    "router.independent-rows",
    "required",
    cases=Batches(
        TIES,
        EVEN_BIASES,
        beside=TIE_HEAVY,
        steps=(2,),
        row_counts=(2, 3, 4, 6, 8, 9, 33),
        cpu_row_counts=(2, 4, 6),
    ),
    needs=[rows_over(1)],
)
def independent_rows(router: RouterTrial) -> None:
    """What the other rows hold changes no bit of a row's result."""
    router.expect_rows_independent()


@clause(
    "router.padded-rows",
    "required",
    cases=Batches(TIE_HEAVY, padded=True, any_features=True),
    pinned=examples(replace(v4(Row("noise", 2), count=8, live=6), nan_padding=True)),
    needs=[feature("live_rows")],
    weight=1.5,
)
def padded_rows(router: RouterTrial) -> None:
    """Rows from `live_rows` on have ids -1 and weights 0, whatever they hold, even NaN."""
    every_step_is_right(router)


@clause(
    "router.packed",
    "required",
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
def packed(router: RouterTrial) -> None:
    """A word is `(id << 16) | bf16_bits(weight)`, rounded to nearest even.

    A padded row's is 0xffff0000.
    """
    every_step_is_right(router)


# Streams, graphs and PDL

CHANGING = Batches(TIE_HEAVY, ANY_BIAS, steps=(2, 3, 4), any_features=True)
# Stale data is all equal, so it must not give the same result.
UNEQUAL = Batches(rows.small, ("noise",), steps=(2, 3), any_features=True)
SIX_TWO_EIGHT = RouterCase(
    8, 384, 6, tuple(Step((Row("noise", 2),), "noise", live=live) for live in (6, 2, 8))
)


@clause("router.current-stream", "required", cases=Batches(BENIGN), needs=[gpu], weight=0.25)
def current_stream(router: RouterTrial) -> None:
    """The work is ordered on the current stream: after its producer, before its consumer."""
    for routing in router.behind_a_slow_producer():
        routing.expect_right()


@clause(
    "router.graph-replay",
    "required",
    cases=CHANGING,
    pinned=examples(SIX_TWO_EIGHT),
    needs=[graphs],
)
def graph_replay(router: RouterTrial) -> None:
    """A graph captured once is right on every replay, as logits, bias and live rows change."""
    for routing in router.replayed():
        routing.expect_right()


@clause("router.pdl-wait", "required", cases=UNEQUAL, needs=[gpu, graphs], weight=0.5)
def pdl_wait(router: RouterTrial) -> None:
    """The logits are not read before the kernel that writes them has ended, even under PDL."""
    for routing in router.behind_an_early_release():
        routing.expect_right()


# Claims


def each_matches(routings: Iterable[Routing], expected: list[Routing], how: str) -> None:
    for routing, earlier in zip(routings, expected, strict=True):
        routing.expect_right()
        routing.expect_same_bits(earlier, how)


@clause(
    "router.pdl-bias",
    "claimed",
    cases=UNEQUAL,
    needs=[claims("produced_bias"), gpu, graphs],
    weight=0.5,
)
def pdl_bias(router: RouterTrial) -> None:
    """Nor is the bias, so the kernel just before may write it."""
    for routing in router.behind_an_early_release(bias_too=True):
        routing.expect_right()


@clause(
    "router.tie-rule",
    "claimed",
    cases=Batches(TIES, EVEN_BIASES, any_dtypes=True),
    pinned=examples(v4(Row("tied", band=384)), replace(v4(Row("noise", 2)), dtype="bfloat16")),
    needs=[claims("ties")],
)
def tie_rule(router: RouterTrial) -> None:
    """Of equal experts at the last rank, those with the lowest (or highest) ids are taken."""
    for routing in router.eager():
        routing.expect_ties_to(str(router.keywords.ties))


@clause(
    "router.bias-tie-rule",
    "claimed",
    cases=Batches(rows.evened_by_bias, ("far-offset",), beside=rows.evened_by_bias),
    pinned=examples(v4(Row("offset", above=5, band=2), bias="far-offset", count=8)),
    needs=[claims("ties")],
)
def bias_tie_rule(router: RouterTrial) -> None:
    """The tie rule holds too where only the bias makes the fp32 keys equal."""
    for routing in router.eager():
        routing.expect_ties_to(str(router.keywords.ties))


@clause(
    "router.repeatable",
    "claimed",
    cases=Batches(TIES, EVEN_BIASES, any_features=True),
    needs=[claims("repeatable")],
    weight=0.5,
)
def repeatable(router: RouterTrial) -> None:
    """The same input gives the same weights, ids and packed words, in every bit."""
    for first in router.eager():
        first.expect_right()
        for _ in range(3):
            router.again().expect_same_bits(first, "on the first call")


@clause(
    "router.replay-bits",
    "claimed",
    cases=CHANGING,
    pinned=examples(SIX_TWO_EIGHT),
    needs=[claims("repeatable"), graphs],
)
def replay_bits(router: RouterTrial) -> None:
    """Each replay of a graph matches the eager call on the same input, in every bit."""
    eager = list(router.eager())
    each_matches(router.replayed(), eager, "when called eagerly")


@clause(
    "router.pdl-bits",
    "claimed",
    cases=CHANGING,
    pinned=examples(SIX_TWO_EIGHT),
    needs=[claims("repeatable"), feature("pdl"), gpu, graphs],
    weight=0.5,
)
def pdl_bits(router: RouterTrial) -> None:
    """PDL and ordinary launches, eager or replayed, agree in every bit."""
    ordinary = list(router.with_pdl(False).eager())
    how = "in an ordinary eager launch"
    each_matches(router.replayed(), ordinary, how)
    each_matches(router.with_pdl(True).eager(), ordinary, how)
    each_matches(router.behind_an_early_release(router.keywords.produced_bias), ordinary, how)
