"""The cache slots that each token attends to.

A target maps a token's top-k `indices`, or its window, or both, through the block table, and
returns a row of slots and a count.

Every clause judges what attention would then see: the first `count` entries of the row, less each
-1, in any order. Each cell of a table names a page of its own, so a wrong cell gives a wrong slot.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_dsv4.contracts.drawing import one_of
from pytest_dsv4.contracts.slots import KERNEL, limits
from pytest_dsv4.contracts.slots.cases import Request, SlotsCase
from pytest_dsv4.contracts.slots.strategies import (
    STANDARD_CASES,
    WINDOWS,
    Batches,
    anywhere,
    examples,
    full,
    short,
)
from pytest_dsv4.contracts.standard import at_full_size, rule, standard_clauses
from pytest_dsv4.core.clauses import allows, feature, rows_over, takes

STANDARD = standard_clauses(
    KERNEL,
    STANDARD_CASES,
    "vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `make_core_attn_metadata`",
)

OF_INDICES = Batches(listings=("indices", "both"))
OF_WINDOWS = Batches(listings=("window", "both"))
LISTS_INDICES = limits.lists(*OF_INDICES.listings)
LISTS_WINDOWS = limits.lists(*OF_WINDOWS.listings)


def batch(*requests: Request, k: int = 0, spare: int = 0, **more: Any) -> SlotsCase:
    """With a k, an example has indices in each of its listings."""
    tokens = spare + sum(request.tokens for request in requests)
    return SlotsCase(tokens, (requests,), 64, 65, k, 128, **more)


# Indices


indices = rule(
    "slots.indices",
    "required",
    """Each index, in whatever order they come, goes through its own request's row of the table.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `select_decode`, after each top-k.
    """,
    cases=replace(OF_INDICES, kind=full, queries=(1, 2, 6), cpu_requests=(2, 3)),
    needs=[LISTS_INDICES],
    weight=0.5,
)

short_rows = rule(
    "slots.short-rows",
    "required",
    """The -1 that end a row of fewer than k picks name nothing. A row may have no pick at all.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` and SGLang's `select_decode`, while a context is
    short.
    """,
    cases=replace(OF_INDICES, kind=short, queries=(1, 1, 4)),
    pinned=examples(batch(Request(1), Request(3), Request(40), k=128)),
    needs=[LISTS_INDICES],
)

holes = rule(
    "slots.holes",
    "required",
    """A -1 among the picks is not mapped or offset, and pushes no slot past the count.

    Sent by SGLang's `combine_compressed`, after a top-k that dropped masked scores.
    """,
    cases=replace(
        OF_INDICES,
        kind=one_of(full, anywhere, short),
        holes=("one", "leading", "scattered", "trailing"),
        cpu_requests=(2, 3),
    ),
    pinned=examples(batch(*[Request(400, holes="scattered")] * 2, k=128)),
    needs=[LISTS_INDICES, feature("indices"), allows("holes")],
    weight=0.5,
)

long_rows = rule(
    "slots.long-rows",
    "required",
    """Of 2,048 indices, and of 8,192, each is mapped and counted.

    Sent by vLLM's `_forward_prefill` and SGLang's `ensure_c128`: ratio 128 lists every entry.
    """,
    cases=replace(OF_INDICES, kind=full, long_rows=True, requests=(1, 3), cpu_requests=(1, 2)),
    needs=[LISTS_INDICES, limits.long_rows],
    weight=0.25,
)

past_the_table = rule(
    "slots.past-the-table",
    "hardened",
    "An index past the end of its row of the table names nothing, and the table is not read there.",
    cases=replace(OF_INDICES, kind=full, past=("near", "far", "far"), all_pages=True),
    pinned=examples(*(batch(Request(4000, past=past), k=128) for past in ("near", "far"))),
    needs=[LISTS_INDICES, feature("indices"), allows("past_the_table")],
)


# The window


window = rule(
    "slots.window",
    "required",
    """A token sees its own position and those before it, `window` in all, and none below 0.

    Sent by vLLM's `DeepseekSparseSWAMetadataBuilder` and SGLang's `make_core_attn_metadata`, in
    every step.
    """,
    cases=replace(OF_WINDOWS, kind=WINDOWS, cpu_requests=(2, 3)),
    pinned=examples(batch(*map(Request, (1, 127, 128, 129, 130)))),
    needs=[LISTS_WINDOWS],
)

several_tokens = rule(
    "slots.several-tokens",
    "required",
    """Each of a request's tokens, be they drafts or a prefill's, has a window of its own.

    Sent by vLLM's `DeepseekSparseSWAMetadataBuilder` and SGLang's `make_core_attn_metadata`, under
    speculation and in prefill.
    """,
    cases=replace(OF_WINDOWS, kind=WINDOWS, queries=(2, 4, 6, 7, 19), cpu_requests=(1, 2)),
    needs=[LISTS_WINDOWS, rows_over(1)],
    weight=0.5,
)

window_starts = rule(
    "slots.window-starts",
    "required",
    """No position before a request's `window_starts` is listed.

    Sent by V4.1's bounded replay, as in vLLM's `DeepseekV41ModelState`: after a hit in the prefix
    cache, the window's earlier keys do not exist.
    """,
    cases=replace(OF_WINDOWS, starts=True, queries=(1, 2, 9), cpu_requests=(2, 3)),
    needs=[LISTS_WINDOWS, feature("window_starts")],
    weight=0.5,
)

draft_block = rule(
    "slots.draft-block",
    "required",
    """Each token of a draft block sees the whole block, and the `window` positions before it.

    Sent by vLLM's `DeepseekSparseSWAMetadataBuilder` and SGLang's `get_dspark_swa_page_indices`,
    under DSpark.
    """,
    cases=Batches(one_of(anywhere, WINDOWS), ("window",), drafts=True, padding=("cleared",)),
    needs=[limits.lists("window"), feature("draft_block")],
    weight=0.5,
)

one_list = rule(
    "slots.one-list",
    "required",
    """A token's picks and its window share one row and one count, though each has its own table.

    Sent by vLLM's `_forward_prefill` and SGLang's `combine_compressed`.
    """,
    cases=Batches(one_of(short, short, full), ("both",), queries=(1, 3, 9), cpu_requests=(2, 3)),
    needs=[limits.lists("both")],
    weight=0.5,
)


# Padding


padding_tokens = rule(
    "slots.padding-tokens",
    "required",
    """A token that pads the batch sees nothing, whatever an earlier step left in its row.

    Sent by vLLM's `DeepseekSparseSWAMetadataBuilder`, in each padded graph.
    """,
    cases=Batches(padding=("stale", "stale", "cleared"), queries=(1, 2)),
    pinned=examples(*(batch(Request(200), k=k, spare=1, padding="stale") for k in (0, 128))),
    needs=[limits.padding, rows_over(1)],
    weight=0.5,
)

dead_requests = rule(
    "slots.dead-requests",
    "hardened",
    "A token that is not live sees nothing wherever it stands, and harms no token after it.",
    cases=Batches(anywhere, dead=True, requests=(2, 3, 12), cpu_requests=(2, 3)),
    needs=[feature("live"), rows_over(1)],
)

stale_requests = rule(
    "slots.stale-requests",
    "hardened",
    "The table is not read for a padding token, whose request may lie far outside it.",
    cases=Batches(padding=("next-request", "far-request", "far-request", "negative-request")),
    pinned=examples(*(batch(Request(200), k=k, spare=1, padding="far-request") for k in (0, 128))),
    needs=[limits.padding, takes("requests"), allows("stale_requests"), rows_over(1)],
)


# Sizes


page_sizes = rule(
    "slots.page-sizes",
    "required",
    """A page may hold from 2 slots to 256.

    Sent by vLLM's `DeepseekV4FlashMLAAttention` at ratio 128, and in V4.1's window cache.
    """,
    cases=Batches(anywhere, all_pages=True, cpu_requests=(1, 2)),
)

long_contexts = rule(
    "slots.long-contexts",
    "required",
    """Positions up to 2^20, and slots past 2^27, are right.

    Sent by vLLM's `DeepseekV4FlashMLAAttention`, at the model's full context and with tens of GiB
    of cache.
    """,
    cases=Batches(anywhere, far=True, entries=2**20, requests=(1, 2, 3), cpu_requests=(1,)),
    weight=0.5,
)

prefill_tokens = rule(
    "slots.prefill-tokens",
    "required",
    """A request may bring thousands of tokens, and the last of them is right.

    Sent by vLLM's `_forward_prefill` and SGLang's `combine_compressed`, up to 16,384 at once.
    """,
    run=at_full_size,
    cases=Batches(
        queries=(257, 1025, 2048),
        soak_queries=(4097, 8192, 16384),
        requests=(1, 2, 3),
        cpu_requests=(1, 2),
        entries=16384,
    ),
    needs=[rows_over(256)],
    weight=0.125,
)

many_requests = rule(
    "slots.many-requests",
    "required",
    """A batch may hold over a thousand requests, and the last of them is right.

    Sent by vLLM's `DeepseekSparseSWAMetadataBuilder`, on a full server.
    """,
    run=at_full_size,
    cases=Batches(
        anywhere, copies=(257, 1024, 1025), requests=(1, 3), cpu_requests=(1, 2), entries=1024
    ),
    needs=[rows_over(256)],
    weight=0.125,
)
