"""Decode metadata.

Token j of a request of length L, drafts included, with q query tokens sees
`max(0, (L - q + j + 1) // compress_ratio)` entries. A token of no request sees none. Where there is
a block table, each live token has its request's row.

In every clause a write to an input is a violation.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.metadata import batches, limits
from pytest_dsv4.contracts.metadata.strategies import (
    Decodes,
    example,
    examples,
    one,
    then,
    with_table,
)
from pytest_dsv4.core.clauses import Scope, allows, claims, clause, feature, graphs

if TYPE_CHECKING:
    from pytest_dsv4.contracts.metadata.cases import MetadataCase
    from pytest_dsv4.contracts.metadata.trial import MetadataTrial


def every_step_is_exact(metadata: MetadataTrial) -> None:
    for produced in metadata.eager():
        produced.expect_exact()


def every_replay_is_exact(metadata: MetadataTrial) -> None:
    for produced in metadata.replayed():
        produced.expect_exact()


# Live requests


@clause(
    "metadata.context-lengths",
    "required",
    cases=Decodes(one(batches.full)),
    pinned=examples(example(2, ([10, 7], [2, 2], 4))),
)
def context_lengths(metadata: MetadataTrial) -> None:
    """Each token sees its request's context up to and including itself."""
    every_step_is_exact(metadata)


@clause(
    "metadata.long-contexts",
    "required",
    cases=Decodes(one(batches.full), shortest=65536, longest=(2**20,)),
    pinned=examples(example(2, ([2**20, 65537], [2, 2], 4))),
    needs=[limits.long_contexts],
    weight=0.5,
)
def long_contexts(metadata: MetadataTrial) -> None:
    """Contexts of up to 1,048,576 tokens are exact."""
    every_step_is_exact(metadata)


@clause(
    "metadata.compress-ratio",
    "required",
    cases=Decodes(one(batches.full), least_next_n=2, compressed=True),
    pinned=examples(example(4, ([9], [4], 4), ratio=4)),
    needs=[limits.compression],
)
def compress_ratio(metadata: MetadataTrial) -> None:
    """A token's context is counted in tokens first, and only then divided by the ratio."""
    every_step_is_exact(metadata)


@clause(
    "metadata.shallow-steps",
    "required",
    cases=Decodes(one(batches.shallow), least_next_n=2),
    needs=[limits.drafts, limits.told_depth],
)
def shallow_steps(metadata: MetadataTrial) -> None:
    """A step may verify fewer than `next_n` tokens of every request."""
    every_step_is_exact(metadata)


@clause(
    "metadata.ragged-batches",
    "required",
    cases=Decodes(one(batches.ragged), least_next_n=2),
    pinned=examples(
        *(example(n, ([9, 5, 7, 300, 4, 8], [2, 1, 1, 2, 1, 1], 8)) for n in (2, 3)),
    ),
    needs=[limits.drafts, limits.ragged],
)
def ragged_batches(metadata: MetadataTrial) -> None:
    """Requests with different numbers of tokens get one length for each token."""
    every_step_is_exact(metadata)


@clause(
    "metadata.block-table",
    "required",
    cases=Decodes(one(batches.filled, batches.ragged), shortest=257, tabled=True),
    pinned=examples(
        *(
            with_table(example(n, ([700, 600], [n, n], 2 * n)), gap=g)
            for n in (2, 3)
            for g in (0, 5)
        )
    ),
    needs=[feature("block_table")],
)
def block_table(metadata: MetadataTrial) -> None:
    """Each token has its request's row of the block table, whatever its width and stride."""
    every_step_is_exact(metadata)


@clause(
    "metadata.leaves-inputs",
    "required",
    cases=Decodes(one(batches.full, batches.ragged)),
    weight=0.5,
)
def leaves_inputs(metadata: MetadataTrial) -> None:
    """No input is changed: every layer's builder is given the same ones."""
    every_step_is_exact(metadata)


# Padding


def padding_examples(scope: Scope) -> list[MetadataCase]:
    as_vllm = examples(
        example(2, ([5, 9, 7, 0], [2, 2, 2, 0], 8)), example(2, ([5, 0], [2, 0], 4)), pad_length=0
    )
    as_sglang = examples(example(4, ([1], [4], 4)), example(3, ([1], [3], 3)), pad_length=1)
    return [*as_vllm(scope), *as_sglang(scope)]


@clause(
    "metadata.padding-requests",
    "required",
    cases=Decodes(one(batches.padded, batches.padded, batches.ragged_and_padded), least_next_n=2),
    pinned=padding_examples,
    needs=[limits.padding],
)
def padding_requests(metadata: MetadataTrial) -> None:
    """A request that only pads the batch never gets a negative context length.

    vLLM pads with length 0 and no query tokens, and SGLang with length 1 and `next_n` of them.
    """
    every_step_is_exact(metadata)


@clause(
    "metadata.short-lengths",
    "hardened",
    cases=Decodes(one(batches.short), least_next_n=2),
    pinned=examples(
        example(2, ([0, 5], [2, 2], 4)),
        example(2, ([5, 0], [2, 2], 4)),
        example(4, ([1], [4], 4)),
        example(3, ([5, 0], [2, 3], 5)),
    ),
    needs=[allows("short_lengths")],
)
def short_lengths(metadata: MetadataTrial) -> None:
    """A request that is shorter than its query gives its first tokens 0, wherever it stands."""
    every_step_is_exact(metadata)


@clause(
    "metadata.token-padding",
    "required",
    cases=Decodes(one(batches.bucketed)),
    pinned=examples(example(3, ([10, 7], [3, 1], 6))),
    needs=[limits.ragged, allows("token_padding"), allows("bucket_padding")],
)
def token_padding(metadata: MetadataTrial) -> None:
    """The tokens that pad a batch to its graph's bucket see nothing."""
    every_step_is_exact(metadata)


@clause(
    "metadata.large-buckets",
    "required",
    cases=Decodes(one(batches.filled, batches.ragged), least_next_n=2, at_request_limit=True),
    pinned=examples(example(2, ([5, 6, 7, 8], [2, 2, 2, 2], 8))),
    needs=[limits.drafts],
    weight=0.5,
)
def large_buckets(metadata: MetadataTrial) -> None:
    """A batch may have more tokens than the engine's limit on requests."""
    every_step_is_exact(metadata)


@clause(
    "metadata.oversized-buckets",
    "hardened",
    cases=Decodes(one(batches.over_bucketed), at_request_limit=True),
    pinned=examples(example(3, ([5, 6], [3, 3], 8))),
    needs=[limits.ragged, allows("token_padding"), allows("bucket_padding")],
    weight=0.5,
)
def oversized_buckets(metadata: MetadataTrial) -> None:
    """A bucket may have more tokens than `max_requests` requests can fill."""
    every_step_is_exact(metadata)


@clause(
    "metadata.only-padding",
    "required",
    cases=Decodes(then(batches.filled, batches.only_padding)),
    needs=[limits.padding, allows("idle_batches")],
    weight=0.5,
)
def only_padding(metadata: MetadataTrial) -> None:
    """A batch of nothing but padding, as an idle rank runs, sees nothing of the step before."""
    every_step_is_exact(metadata)


@clause(
    "metadata.no-tokens",
    "required",
    cases=Decodes(then(batches.no_tokens, batches.full, batches.no_tokens)),
    needs=[allows("idle_batches")],
    weight=0.25,
)
def no_tokens(metadata: MetadataTrial) -> None:
    """A batch with no requests and no tokens gives no lengths, and no error."""
    every_step_is_exact(metadata)


# Steps and graphs

SHRINKING = example(2, ([9] * 8, [2] * 8, 16), ([5, 6, 0, 0, 0, 0, 0, 0], [2, 2] + [0] * 6, 16))
CHANGING = Decodes(then(batches.filled, batches.padded, batches.smaller, batches.filled))


@clause(
    "metadata.reused-buffers",
    "required",
    cases=CHANGING,
    pinned=examples(SHRINKING, pad_length=0),
)
def reused_buffers(metadata: MetadataTrial) -> None:
    """A smaller batch in the same buffers keeps nothing of a larger one."""
    every_step_is_exact(metadata)


@clause(
    "metadata.graph-replay",
    "required",
    cases=CHANGING,
    pinned=examples(SHRINKING, pad_length=0),
    needs=[graphs],
)
def graph_replay(metadata: MetadataTrial) -> None:
    """Each replay reads the new step's values, though other graphs use the same buffers."""
    every_replay_is_exact(metadata)


@clause(
    "metadata.replay-depths",
    "required",
    cases=Decodes(batches.deep_and_shallow, least_next_n=2),
    needs=[graphs, limits.drafts, limits.told_depth],
)
def replay_depths(metadata: MetadataTrial) -> None:
    """A graph captured at one depth still reads the right place after steps at another."""
    every_replay_is_exact(metadata)


# Claims


@clause(
    "metadata.device-query-lengths",
    "claimed",
    cases=Decodes(one(batches.trimmed_on_device), least_next_n=2),
    pinned=examples(example(3, ([10, 20], [3, 1], 4), cpu_queries=(2, 2))),
    needs=[claims("device_query_lengths")],
)
def device_query_lengths(metadata: MetadataTrial) -> None:
    """Where the query lengths on the device differ from the CPU's copy, the device is right."""
    every_step_is_exact(metadata)


@clause(
    "metadata.varlen-graphs",
    "claimed",
    cases=Decodes(batches.uniform_then_ragged, least_next_n=3),
    pinned=examples(example(3, ([10, 20], [2, 2], 4), ([10, 20], [3, 1], 4))),
    needs=[claims("varlen_graphs"), graphs],
)
def varlen_graphs(metadata: MetadataTrial) -> None:
    """A graph captured on a uniform batch replays ragged ones."""
    every_replay_is_exact(metadata)
