"""Manifold-constrained hyper-connections: a token's four residual streams, around each sublayer.

The pre step projects the streams, over their RMS, onto 24 logits. Sigmoids make the pre and post
mixes of the first 8, and a softmax and 20 Sinkhorn rounds make `comb` of the rest. The sublayer's
input is the streams' sum by the pre mix: in V4.1, by the previous sublayer's. The post step makes
stream j anew, as `post[j] x + sum(comb[i, j] streams[i])`.

Every clause checks every result, against bounds that follow from the declared `precision`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_dsv4.contracts.drawing import sweep
from pytest_dsv4.contracts.mhc import KERNEL, limits
from pytest_dsv4.contracts.mhc.strategies import (
    FEW_TERMS,
    SEVERAL,
    STANDARD_CASES,
    Batches,
    batch,
    examples,
)
from pytest_dsv4.contracts.standard import at_full_size, right, rule, standard_clauses
from pytest_dsv4.core.clauses import claims, clause, feature, gpu, graphs, rows_over

if TYPE_CHECKING:
    from pytest_dsv4.contracts.mhc.cases import MhcCase
    from pytest_dsv4.contracts.mhc.oracle import Mixed
    from pytest_dsv4.contracts.trial import Trial

STANDARD = standard_clauses(KERNEL, STANDARD_CASES, "both engines' `DeepseekV4DecoderLayer`")


# The pre step

mixes = rule(
    "mhc.mixes",
    "required",
    """The mixes come from every channel of every stream, each with its own scale and base.

    Sent by both engines' `DeepseekV4DecoderLayer`, twice in every layer.
    """,
    cases=Batches(
        ("edges", "edges", "edges", "sparse", "noise"),
        least_beside=1,
        gains=(0, 0, -3),
        cpu_counts=(3, 6, 1),
    ),
    pinned=examples(batch(3, "edges", "sparse", "noise")),
    needs=[feature("fn")],
)

precision = rule(
    "mhc.precision",
    "required",
    """The projection keeps as many bits as the target's `precision` says.

    Sent by both engines' `DeepseekV4DecoderLayer`, whose weights are fp32.
    """,
    cases=Batches(("single",), beside=FEW_TERMS, fns=("dense",), gains=(0,), bases=("noise",)),
    pinned=examples(batch(6, "single")),
    needs=[feature("fn")],
    weight=0.5,
)

sinkhorn = rule(
    "mhc.sinkhorn",
    "required",
    """`comb` is balanced for 20 rounds, no fewer and no more, and its columns come last.

    Sent by both engines' `DeepseekV4DecoderLayer`, with the count that the models' configs give.
    """,
    cases=Batches((*FEW_TERMS, "zero"), gains=(-6, -3, -12), bases=("triangular", "diagonal")),
    pinned=examples(batch(2, "single", "zero", gain=-6, base="triangular")),
    needs=[limits.returns("next_comb")],
    weight=0.5,
)

layer_input = rule(
    "mhc.layer-input",
    "required",
    """The streams are collapsed in fp32, and rounded once.

    Sent by both engines' `DeepseekV4DecoderLayer`, and by `DeepseekV4Model` for its head.
    """,
    cases=Batches(("noise", "outliers"), gains=(-12, -20, 0), normed=False),
    pinned=examples(batch(2, "noise", gain=-20)),
    needs=[limits.returns("layer_input")],
    weight=0.5,
)

norm = rule(
    "mhc.norm",
    "required",
    """With `norm_weight`, the sublayer's input is the RMSNorm of the collapsed streams.

    Sent by both engines' `DeepseekV4DecoderLayer`, which fuse the sublayer's norm.
    """,
    cases=Batches(exponents=(0, 0, -10), gains=(-12, -6, 0), normed=True),
    needs=[limits.norms],
    weight=0.75,
)

magnitudes = rule(
    "mhc.magnitudes",
    "required",
    """A token is right at any size, from zeros, where only `norm_eps` divides, to 2^24.

    Sent by both engines' `DeepseekV4Model`: streams begin as an embedding, or as padding's zeros.
    """,
    cases=Batches(("sparse", "noise", "outliers", "zero"), sweep(-36, 14), gains=sweep(-6, 2)),
    pinned=examples(batch(2, "zero", "noise")),
)

extreme_logits = rule(
    "mhc.extreme-logits",
    "hardened",
    """Logits of hundreds overflow nothing, and a gate that is shut still lets 1e-6 through.""",
    cases=Batches(FEW_TERMS, gains=(0, -6, 7), bases=("huge", "closed"), normed=False),
    pinned=examples(batch(1, "sparse", base="huge"), batch(1, "sparse", base="closed")),
    needs=[feature("fn")],
)


# The post step, and the forms that join steps

post = rule(
    "mhc.post",
    "required",
    """Each new stream takes its column of `comb`, is summed in fp32, and is rounded once.

    Sent by both engines' `DeepseekV4DecoderLayer`, after every sublayer.
    """,
    cases=Batches(("noise", "outliers")),
    needs=[feature("x")],
    weight=0.5,
)

fused = rule(
    "mhc.fused",
    "required",
    """A pre step that follows a post step works from the new streams, rounded or not.

    Sent by both engines' `DeepseekV4DecoderLayer`, between sublayers.
    """,
    cases=Batches(gains=(0,)),
    needs=[feature("x"), limits.returns("layer_input")],
    weight=0.5,
)

carried_mix = rule(
    "mhc.carried-mix",
    "required",
    """Given `pre_mix`, it collapses by that, and returns its own pre mix for the next sublayer.

    Sent by both engines' `DeepseekV4DecoderLayer`, for V4.1.
    """,
    cases=Batches(),
    needs=[feature("pre_mix")],
    weight=0.25,
)

first_layer = rule(
    "mhc.first-layer",
    "required",
    """Each stream begins as a copy of the embedding, and a pre step sees all four.

    Sent by both engines' `DeepseekV4Model`, for the first layer.
    """,
    cases=Batches(exponents=(0, -7), gains=(0,)),
    needs=[feature("embedding")],
    weight=0.25,
)


# The batch

batch_sizes = rule(
    "mhc.batch-sizes",
    "required",
    """Each token is right in a decode batch of any size, on either side of a tile's edge.

    Sent by both engines' `DeepseekV4DecoderLayer`, whose kernels change with the batch's size.
    """,
    cases=Batches(
        gains=(0, -3),
        counts=(1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 47, 48, 49, 63, 64),
        cpu_counts=(1, 17, 1, 2, 8, 16, 17, 33),
    ),
    pinned=examples(batch(1, "sparse"), batch(17, "sparse", "noise")),
)

prefill = rule(
    "mhc.prefill",
    "required",
    """Each token is right in a batch of thousands.

    Sent by both engines' `DeepseekV4DecoderLayer`, in a prefill.
    """,
    run=at_full_size,
    cases=Batches(
        FEW_TERMS,
        least_beside=2,
        gains=(0, -3),
        counts=(1024, 100, 1000, 4097),
        cpu_counts=(1024, 1025),
        soak_counts=(65, 129, 257, 2049, 8192, 16384),
        one_width=True,
    ),
    pinned=examples(batch(1024, "sparse", "noise", "edges")),
    needs=[rows_over(64)],
    weight=0.125,
)

nan_padding = rule(
    "mhc.nan-padding",
    "required",
    """A token that holds NaN may give anything, and spoils no other.

    Sent by vLLM's `DeepseekV4DecoderLayer` in a padded graph, where its own kernels expect NaN.
    """,
    cases=replace(SEVERAL, values=("nan",), least_beside=1),
    pinned=examples(batch(3, "noise", "nan")),
    needs=[rows_over(1)],
    weight=0.25,
)


@clause("mhc.pdl-wait", "required", cases=Batches(steps=(2,)), needs=[gpu, graphs], weight=0.125)
def pdl_wait(trial: Trial[MhcCase, Mixed]) -> None:
    """Neither the streams nor `x` are read before the kernel that writes them ends, under PDL too.

    Sent by both engines' `mhc_post_tilelang`, which lets the next kernel start early.
    """
    late = [name for name in ("x", "streams", "embedding") if name in trial.case.given]
    right(trial.replayed(late))


@clause(
    "mhc.batch-invariant",
    "claimed",
    cases=Batches(("noise",), counts=(2, 9, 33, 64, 100)),
    needs=[claims("batch_invariant"), rows_over(1), gpu],
    weight=0.5,
)
def batch_invariant(trial: Trial[MhcCase, Mixed]) -> None:
    """A token's results keep every bit in a batch of another size.

    On a CPU the order of a sum is the library's, and changes with the size of a tile.
    """
    case = trial.case
    fewer = max(case.tokens // 2 if case.seed % 2 else 1, trial.keywords.min_rows)
    (few,) = right(trial.on(replace(case, tokens=fewer)).eager())
    (many,) = right(trial.eager())
    many.expect_same_bits(few, f"in a batch of {fewer}", slice(fewer))
