"""Decode metadata.

Token j of a request of length L, drafts included, with q query tokens sees
`max(0, (L - q + j + 1) // compress_ratio)` entries. A token of no request sees none. Where there is
a block table, each live token has its request's row.

In every clause a write to an input is a violation.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.metadata import KERNEL, batches, limits
from pytest_dsv4.contracts.metadata.strategies import (
    STANDARD_CASES,
    Decodes,
    example,
    examples,
    one,
    then,
    with_table,
)
from pytest_dsv4.contracts.standard import at_full_size, in_a_graph, rule, standard_clauses
from pytest_dsv4.core.clauses import Scope, allows, claims, feature, graphs

if TYPE_CHECKING:
    from pytest_dsv4.contracts.metadata.cases import MetadataCase

STANDARD = standard_clauses(
    KERNEL,
    STANDARD_CASES,
    "vLLM's `GPUModelRunner.execute_model` and SGLang's `init_forward_metadata`",
)


# Live requests


context_lengths = rule(
    "metadata.context-lengths",
    "required",
    """Each token sees its request's context up to and including itself.

    Sent by vLLM's `GPUModelRunner.execute_model` and SGLang's `init_forward_metadata`, at every
    step.
    """,
    cases=Decodes(one(batches.full)),
    pinned=examples(example(2, ([10, 7], [2, 2], 4))),
)

long_contexts = rule(
    "metadata.long-contexts",
    "required",
    """Contexts of up to 1,048,576 tokens are exact.

    Sent by vLLM's `GPUModelRunner.execute_model` and SGLang's `init_forward_metadata`, up to the
    model's limit.
    """,
    cases=Decodes(one(batches.full), shortest=65536, longest=(2**20,)),
    pinned=examples(example(2, ([2**20, 65537], [2, 2], 4))),
    needs=[limits.long_contexts],
    weight=0.5,
)

compress_ratio = rule(
    "metadata.compress-ratio",
    "required",
    """A token's context is counted in tokens first, and only then divided by the ratio.

    Sent by vLLM's `GPUModelRunner.execute_model` and SGLang's `init_forward_metadata`, for each
    compressed cache.
    """,
    cases=Decodes(one(batches.full), least_next_n=2, compressed=True),
    pinned=examples(example(4, ([9], [4], 4), ratio=4)),
    needs=[limits.compression],
)

shallow_steps = rule(
    "metadata.shallow-steps",
    "required",
    """A step may verify fewer than `next_n` tokens of every request.

    Sent by vLLM's `GPUModelRunner.execute_model`, for requests that have no drafts yet.
    """,
    cases=Decodes(one(batches.shallow), least_next_n=2),
    needs=[limits.drafts, limits.told_depth],
)

ragged_batches = rule(
    "metadata.ragged-batches",
    "required",
    """Requests with different numbers of tokens get one length for each token.

    Sent by vLLM's `GPUModelRunner.execute_model`, when only some requests have drafts.
    """,
    cases=Decodes(one(batches.ragged), least_next_n=2),
    pinned=examples(
        *(example(n, ([9, 5, 7, 300, 4, 8], [2, 1, 1, 2, 1, 1], 8)) for n in (2, 3)),
    ),
    needs=[limits.drafts, limits.ragged],
)

block_table = rule(
    "metadata.block-table",
    "required",
    """Each token has its request's row of the block table, whatever its width and stride.

    Sent by vLLM's `GPUModelRunner.execute_model`.
    """,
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

block_sizes = rule(
    "metadata.block-sizes",
    "required",
    """With blocks of 64 or 128 tokens, a token has every block of its request.

    Sent by vLLM's runner for V4.1, whose `DeepseekV41IndexerBackend` asks for them.
    """,
    cases=Decodes(
        one(batches.filled, batches.ragged), shortest=257, tabled=True, small_blocks=True
    ),
    needs=[feature("block_table"), limits.small_blocks],
    weight=0.5,
)

many_requests = rule(
    "metadata.many-requests",
    "required",
    """Batches of up to 2,048 requests are right, to the last token.

    Sent by vLLM's `GPUModelRunner.execute_model`, whose default limit is 1,024 requests.
    """,
    run=at_full_size,
    cases=Decodes(
        one(batches.filled, batches.ragged),
        longest=(700, 5000),
        slots=(1025, 257, 512, 1024, 2048),
        cpu_slots=(1025, 512),
        at_request_limit=True,
    ),
    weight=0.1,
)


# Padding


def padding_examples(scope: Scope) -> list[MetadataCase]:
    as_vllm = examples(
        example(2, ([5, 9, 7, 0], [2, 2, 2, 0], 8)), example(2, ([5, 0], [2, 0], 4)), pad_length=0
    )
    as_sglang = examples(example(4, ([1], [4], 4)), example(3, ([1], [3], 3)), pad_length=1)
    return [*as_vllm(scope), *as_sglang(scope)]


padding_requests = rule(
    "metadata.padding-requests",
    "required",
    """A request that only pads the batch never gets a negative context length.

    vLLM pads with length 0 and no query tokens, and SGLang with length 1 and `next_n` of them.

    Sent by vLLM's `GPUModelRunner.execute_model` and SGLang's `init_forward_metadata_draft_extend`,
    in graphs.
    """,
    cases=Decodes(one(batches.padded, batches.padded, batches.ragged_and_padded), least_next_n=2),
    pinned=padding_examples,
    needs=[limits.padding],
)

short_lengths = rule(
    "metadata.short-lengths",
    "hardened",
    "A request that is shorter than its query gives its first tokens 0, wherever it stands.",
    cases=Decodes(one(batches.short), least_next_n=2),
    pinned=examples(
        example(2, ([0, 5], [2, 2], 4)),
        example(2, ([5, 0], [2, 2], 4)),
        example(4, ([1], [4], 4)),
        example(3, ([5, 0], [2, 3], 5)),
    ),
    needs=[allows("short_lengths")],
)

token_padding = rule(
    "metadata.token-padding",
    "required",
    """The tokens that pad a batch to its graph's bucket see nothing.

    Sent by vLLM's `GPUModelRunner.execute_model`, in graphs.
    """,
    cases=Decodes(one(batches.bucketed)),
    pinned=examples(example(3, ([10, 7], [3, 1], 6))),
    needs=[limits.ragged, allows("token_padding"), allows("bucket_padding")],
)

added_tokens = rule(
    "metadata.added-tokens",
    "required",
    """After uniform requests, each token that data parallelism adds gets a length too, of 0.

    Sent by SGLang's `prepare_mlp_sync_batch`, with data-parallel attention.
    """,
    cases=Decodes(one(batches.with_added_tokens), least_next_n=2),
    pinned=examples(example(2, ([10], [2], 4))),
    needs=[limits.pads_with_one, allows("token_padding"), allows("bucket_padding")],
    weight=0.5,
)

large_buckets = rule(
    "metadata.large-buckets",
    "required",
    """A batch may have more tokens than the engine's limit on requests.

    Sent by vLLM's `GPUModelRunner.execute_model`, with speculation.
    """,
    cases=Decodes(one(batches.filled, batches.ragged), least_next_n=2, at_request_limit=True),
    pinned=examples(example(2, ([5, 6, 7, 8], [2, 2, 2, 2], 8))),
    needs=[limits.drafts],
    weight=0.5,
)

oversized_buckets = rule(
    "metadata.oversized-buckets",
    "hardened",
    "A bucket may have more tokens than `max_requests` requests can fill.",
    cases=Decodes(one(batches.over_bucketed), at_request_limit=True),
    pinned=examples(example(3, ([5, 6], [3, 3], 8))),
    needs=[limits.ragged, allows("token_padding"), allows("bucket_padding")],
    weight=0.5,
)

only_padding = rule(
    "metadata.only-padding",
    "required",
    """A batch of nothing but padding, as an idle rank runs, sees nothing of the step before.

    Sent by SGLang's `init_forward_metadata`, in capture and on an idle data-parallel rank.
    """,
    cases=Decodes(then(batches.filled, batches.only_padding)),
    needs=[limits.padding, allows("idle_batches")],
    weight=0.5,
)


# Graphs


replay_depths = rule(
    "metadata.replay-depths",
    "required",
    """A graph captured at one depth still reads the right place after steps at another.

    Sent by vLLM's `GPUModelRunner.execute_model`, which has a graph for each depth.
    """,
    run=in_a_graph,
    cases=Decodes(batches.deep_and_shallow, least_next_n=2),
    needs=[graphs, limits.drafts, limits.told_depth],
)


# Claims


prefills = rule(
    "metadata.prefills",
    "claimed",
    "A request may have thousands of tokens in one step, and each sees the context up to itself.",
    cases=Decodes(
        one(batches.prefill), longest=(20000, 700, 2**20), slots=(2, 3, 8), cpu_slots=(2, 3)
    ),
    needs=[claims("prefills"), limits.ragged],
    weight=0.25,
)

device_query_lengths = rule(
    "metadata.device-query-lengths",
    "claimed",
    "Where the query lengths on the device differ from the CPU's copy, the device is right.",
    cases=Decodes(one(batches.trimmed_on_device), least_next_n=2),
    pinned=examples(example(3, ([10, 20], [3, 1], 4), cpu_queries=(2, 2))),
    needs=[claims("device_query_lengths")],
)

varlen_graphs = rule(
    "metadata.varlen-graphs",
    "claimed",
    "A graph captured on a uniform batch replays ragged ones.",
    run=in_a_graph,
    cases=Decodes(batches.uniform_then_ragged, least_next_n=3),
    pinned=examples(example(3, ([10, 20], [2, 2], 4), ([10, 20], [3, 1], 4))),
    needs=[claims("varlen_graphs"), graphs],
)
