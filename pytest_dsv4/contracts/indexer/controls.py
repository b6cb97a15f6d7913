"""Negative controls: the reference with one step replaced, or faulty host code.

Those for batches that are too large for Triton's interpreter are torch, and picture 132 SMs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants, stored
from pytest_dsv4.contracts.indexer import reference

control = functools.partial(mutants.control, "indexer", of=reference.on_fp8_pages)

_SMS, _PIECE = 132, 256


class Given(NamedTuple):
    q: Tensor
    weights: Tensor
    lengths: Tensor
    max_seq_len: int
    paged_keys: Tensor
    table: Tensor

    def keys(self) -> tuple[Tensor, Tensor]:
        """Each token's, and their scales."""
        size, rows = self.paged_keys.shape[1], (len(self.q), self.table.shape[1])
        pages = self.paged_keys.flatten(1)[self.table.clamp(0, len(self.paged_keys) - 1).long()]
        keys = pages[..., : size * 128].view(self.q.dtype).float().view(*rows, size, 128)
        scales = pages[..., size * 128 :].view(torch.float32)
        return keys.flatten(1, 2), scales.flatten(1)

    def in_torch(
        self,
        dots: Callable[[Tensor], Tensor] = torch.relu,
        scales: Callable[[Tensor], Tensor] = lambda scales: scales,
    ) -> Tensor:
        """Right as it is. It scores every column of every page."""
        keys, factors = self.keys()
        return (dots(self.q.float() @ keys.mT) * self.weights[..., None]).sum(1) * scales(factors)

    def heads_turned(self, by: int | Tensor) -> Tensor:
        """Right too, but summed in another order."""
        order = (torch.arange(self.q.shape[1], device=self.q.device) + by) % self.q.shape[1]
        return self._replace(weights=self.weights[:, order]).in_torch(lambda d: d[:, order].relu())

    def first_pieces(self) -> Tensor:
        """Of each token, and the end of the last one's."""
        return torch.nn.functional.pad((self.lengths + _PIECE - 1) // _PIECE, (1, 0)).cumsum(0)

    def pieces(self, scores: Tensor) -> Tensor:
        """The number of the piece that each score lies in."""
        columns = torch.arange(scores.shape[1], device=scores.device)
        return self.first_pieces()[:-1, None] + columns // _PIECE


class OnPages:
    def __call__(
        self,
        q: Tensor,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        paged_keys: Tensor,
        block_table: Tensor,
    ) -> Tensor:
        return self.score(Given(q, weights, lengths, max_seq_len, paged_keys, block_table))

    def score(self, given: Given) -> Tensor:
        raise NotImplementedError


def on_host(*about: Any, **keywords: Any) -> Callable[[Callable[[Given], Tensor]], Any]:
    def declare(score: Callable[[Given], Tensor]) -> Any:
        members = {"score": staticmethod(score), "__module__": score.__module__}
        return control(*about, **keywords)(type(score.__name__, (OnPages,), members))

    return declare


# Faults in arithmetic


@control("relu-after-the-weight", "scores", step="over_heads")
@triton.jit
def relu_after_the_weight(dots: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.sum(tl.maximum(dots * weights[None, :], 0), 1)


@on_host("sums-32-heads", "scores")
def sums_32_heads(given: Given) -> Tensor:
    return given._replace(q=given.q[:, :32], weights=given.weights[:, :32]).in_torch()


@on_host("dots-in-float16", "ordinary-values")
def dots_in_float16(given: Given) -> Tensor:
    """They overflow, since the scales come later."""
    return given.in_torch(lambda dots: dots.half().float().relu())


@on_host("weights-in-float16", "magnitudes")
def weights_in_float16(given: Given) -> Tensor:
    """Only its range, in which small numbers are flushed."""
    return given._replace(weights=given.weights * (given.weights.abs() > 2.0**-14)).in_torch()


@on_host("dots-in-bfloat16", "precision")
def dots_in_bfloat16(given: Given) -> Tensor:
    return given.in_torch(lambda dots: dots.bfloat16().float().relu())


@on_host("head-weights-in-bfloat16", "precision")
def head_weights_in_bfloat16(given: Given) -> Tensor:
    return given._replace(weights=given.weights.bfloat16().float()).in_torch()


@on_host("flushes-subnormal-queries", "precision")
def flushes_subnormal_queries(given: Given) -> Tensor:
    codes = given.q.view(torch.uint8)
    return given._replace(q=(codes * (codes & 0x78 > 0)).view(given.q.dtype)).in_torch()


@on_host("key-scales-in-bfloat16", "plain-scales")
def key_scales_in_bfloat16(given: Given) -> Tensor:
    return given.in_torch(scales=lambda scales: scales.bfloat16().float())


@control("one-scale-for-128-nibbles", "mxfp4", step="load_vectors", of=reference.flat)
@triton.jit
def one_scale_for_128_nibbles(
    values: tl.tensor, scales: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    vectors = stored.load_elements(values[:, None], tl.arange(0, 128), live[:, None], FORMAT)
    if FORMAT.is_fp4:
        vectors *= stored.load_scales(scales, 0, live, FORMAT)[:, None]
    return vectors


# Faults at the end of a row


@control("one-key-starts-no-tile", "row-ends", step="length_of")
@triton.jit
def one_key_starts_no_tile(lengths: tl.tensor, token: tl.tensor, next_n: tl.tensor) -> tl.tensor:
    length = tl.load(lengths + token)
    return tl.where((length > 1) & (length % 64 == 1), length - 1, length)


@control(
    "stores-whole-pieces", "full-rows", "stray-write", "wrong", step="store", of=reference.into
)
@triton.jit
def stores_whole_pieces(
    row: tl.tensor, column: tl.tensor, scores: tl.tensor, live: tl.tensor
) -> None:
    tl.store(row + column, scores)


@on_host("tiles-run-into-the-next-row", "full-rows")
def tiles_run_into_the_next_row(given: Given) -> Tensor:
    """Its own output has exactly `max_seq_len` columns, and a later row happens to finish first."""
    scores, width = given.in_torch(), given.max_seq_len
    out = scores.new_zeros(scores.numel())
    for token, length in reversed([*enumerate(given.lengths.tolist())]):
        tiles = scores[token, : triton.cdiv(length, 32) * 32]
        out[token * width :][: len(tiles)] = tiles
    return out[: len(scores) * width].view(-1, width)


@on_host("columns-in-16-bits", "long-rows")
def columns_in_16_bits(given: Given) -> Tensor:
    scores = given.in_torch()
    return scores[:, torch.arange(scores.shape[1], device=scores.device) % 2**15]


# Faults in how the work is shared out


@on_host("divides-by-no-work", "little-work", "exception")
def divides_by_no_work(given: Given) -> Tensor:
    sms_a_piece = _SMS // int(given.first_pieces()[-1])
    return given.heads_turned(sms_a_piece)


@on_host("idle-sms-take-piece-0", "little-work")
def idle_sms_take_piece_0(given: Given) -> Tensor:
    """They have loaded no query."""
    scores = given.in_torch()
    return scores.where((given.pieces(scores) > 0) | (given.first_pieces()[-1] >= _SMS), 0)


@on_host("two-pieces-for-each-sm", "much-work")
def two_pieces_for_each_sm(given: Given) -> Tensor:
    scores = given.in_torch()
    return scores.where(given.pieces(scores) < 2 * _SMS, 0)


@on_host("spare-pieces-are-lost", "much-work")
def spare_pieces_are_lost(given: Given) -> Tensor:
    """With a little more work than SMs, it rounds each share down."""
    scores, total = given.in_torch(), given.first_pieces()[-1]
    return scores.where((given.pieces(scores) < _SMS) | (total >= 2 * _SMS), 0)


@on_host("an-empty-row-ends-the-batch", "empty-rows")
def an_empty_row_ends_the_batch(given: Given) -> Tensor:
    """It takes every later row for padding too."""
    return given.in_torch() * ((given.lengths == 0).cumsum(0) == 0)[:, None]


@on_host("prefetches-an-empty-rows-query", "crowded-empty-rows")
def prefetches_an_empty_rows_query(given: Given) -> Tensor:
    """An SM loads the next token's query ahead, and then skips that token for having no keys."""
    first = given.first_pieces()
    sm_of = (torch.stack((first[:-1] - 1, first[:-1])) * _SMS // first[-1].clamp(min=1)).unbind()
    misled = (sm_of[0] == sm_of[1]) & (given.lengths.roll(1) == 0)
    q = given.q.view(torch.uint8)
    return given._replace(
        q=q.roll(1, 0).where(misled[:, None, None], q).view(given.q.dtype)
    ).in_torch()


@on_host("a-negative-length-ends-the-plan", "negative-lengths")
def a_negative_length_ends_the_plan(given: Given) -> Tensor:
    """Unsigned, it takes all the work that there is."""
    return given.in_torch() * ((given.lengths < 0).cumsum(0) == 0)[:, None]


@on_host("scores-256-tokens", "prefill")
def scores_256_tokens(given: Given) -> Tensor:
    """A token's number is kept in a byte."""
    return given.in_torch()[torch.arange(len(given.q), device=given.q.device) % 256]


# Faults with several tokens of one request


@control("drafts-miss-the-past", "drafts", step="length_of")
@triton.jit
def drafts_miss_the_past(lengths: tl.tensor, token: tl.tensor, next_n: tl.tensor) -> tl.tensor:
    """It takes a token's own length for its request's, and so takes the later tokens off again."""
    return tl.load(lengths + token) - (next_n - 1 - token % next_n)


@control("drafts-one-key-apart", "drafts", step="length_of")
@triton.jit
def drafts_one_key_apart(lengths: tl.tensor, token: tl.tensor, next_n: tl.tensor) -> tl.tensor:
    """True only where keys are not compressed."""
    later = next_n - 1 - token % next_n
    return tl.load(lengths + token + later) - later


@control("drafts-in-whole-pairs", "odd-drafts", step="length_of")
@triton.jit
def drafts_in_whole_pairs(lengths: tl.tensor, token: tl.tensor, next_n: tl.tensor) -> tl.tensor:
    return tl.where(token % next_n < tl.maximum(next_n // 2 * 2, 1), tl.load(lengths + token), 0)


@control("drafts-see-the-future", "masked-tail", masks_tail=True)
def drafts_see_the_future(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    table = block_table.repeat_interleave(next_n, 0)
    scores = Given(q, weights, lengths, max_seq_len, paged_keys, table).in_torch()
    last = lengths[next_n - 1 :: next_n].repeat_interleave(next_n)[:, None]
    return scores.where(torch.arange(scores.shape[1], device=q.device) < last, -torch.inf)


# Faults in where the keys are


@control("starts-in-whole-fours", "row-starts", step="start_of", of=reference.flat)
@triton.jit
def starts_in_whole_fours(row_starts: tl.tensor, token: tl.tensor) -> tl.tensor:
    return reference.start_of(row_starts, token) // 4 * 4


@control("a-page-for-each-key", "pages", step="page_of")
@triton.jit
def a_page_for_each_key(
    row: tl.tensor, column: tl.tensor, size: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """It stays among the request's own entries."""
    last = tl.max(tl.where(live, column, 0)) // size
    return reference.page_of(row, tl.minimum(column, last), 1, live)


@control("scales-beside-their-keys", "pages", step="locate")
@triton.jit
def scales_beside_their_keys(
    page: tl.tensor, place: tl.tensor, size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = page.to(tl.int64) * stride + place * FORMAT.record_bytes
    return at, at + FORMAT.value_bytes


@control("scales-after-64-keys", "pages", step="locate")
@triton.jit
def scales_after_64_keys(
    page: tl.tensor, place: tl.tensor, size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return stored.locate(page, place, tl.minimum(size, 64), stride, FORMAT)


@control("assumes-dense-key-pages", "page-stride", step="locate")
@triton.jit
def assumes_dense_key_pages(
    page: tl.tensor, place: tl.tensor, size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return stored.locate(page, place, size, size * FORMAT.record_bytes, FORMAT)


@control("key-page-offset-wraps", "huge-offsets", step="locate")
@triton.jit
def key_page_offset_wraps(
    page: tl.tensor, place: tl.tensor, size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """It drops the sign too, and so stays inside the cache."""
    at, scale_at = stored.locate(page, place, size, stride, FORMAT)
    return at & 0x7FFFFFFF, scale_at & 0x7FFFFFFF


@on_host("same-first-page-same-request", "shared-pages")
def same_first_page_same_request(given: Given) -> Tensor:
    """It groups the tokens that it takes for one request's drafts."""
    leader = (given.table[:, :1] == given.table[:, 0]).byte().argmax(1)
    return given._replace(table=given.table[leader]).in_torch()


@on_host("assumes-a-dense-block-table", "strides")
def assumes_a_dense_block_table(given: Given) -> Tensor:
    table = given.table
    return given._replace(table=table.as_strided(table.shape, (table.shape[1], 1))).in_torch()


@on_host("one-scale-for-a-tile", "unused-slots")
def one_scale_for_a_tile(given: Given) -> Tensor:
    """It brings each 32 scales into range by their largest, live or not."""

    def rescaled(scales: Tensor) -> Tensor:
        tiles = torch.unflatten(scales, 1, (-1, 32))
        return (tiles / tiles.amax(2, keepdim=True) * tiles.amax(2, keepdim=True)).flatten(1)

    return given.in_torch(scales=rescaled)


@on_host("follows-the-whole-table", "table-tail", "exception")
def follows_the_whole_table(given: Given) -> Tensor:
    """On the host, where a bad index only raises."""
    pages = torch.arange(len(given.paged_keys))[given.table.cpu().long()]
    return given._replace(table=pages.to(given.table.device)).in_torch()


# Faults around the call


@on_host("sizes-by-the-longest-row", "no-tokens", "exception")
def sizes_by_the_longest_row(given: Given) -> Tensor:
    return given._replace(max_seq_len=max(given.max_seq_len, int(given.lengths.max()))).in_torch()


@on_host("scales-the-weights-in-place", "leaves-inputs", "stray-write")
def scales_the_weights_in_place(given: Given) -> Tensor:
    return given._replace(weights=given.weights.mul_(2)).in_torch() / 2


@on_host("scores-on-the-default-stream", "current-stream", devices="cuda")
def scores_on_the_default_stream(given: Given) -> Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return given.in_torch()


@control("plans-into-a-new-buffer", "graph-replay", formats="indexer-fp8")
class PlansIntoANewBuffer(reference.Paged):
    """The graph goes on reading the old one."""

    def __init__(self) -> None:
        self._plans: list[reference.Plan] = []

    def plan(self, lengths: Tensor) -> None:
        self._plan = reference.plan_for(lengths)
        self._plans.append(self._plan)


@control("plans-once", "reused-buffers", formats="indexer-fp8")
class PlansOnce(reference.Paged):
    def plan(self, lengths: Tensor) -> None:
        self._plan = self._plan or reference.plan_for(lengths)


class OtherOrderOnceTuned(OnPages):
    _calls = 0

    def score(self, given: Given) -> Tensor:
        self._calls += 1
        return given.heads_turned(5 * (self._calls > 2))


@control("other-order-once-tuned", "repeatable", "unstable", repeatable=True)
class Unrepeatable(OtherOrderOnceTuned):
    pass


@control("other-order-in-a-graph", "replay-bits", "unstable", repeatable=True)
class OtherOrderInAGraph(OtherOrderOnceTuned):
    pass


@on_host("order-follows-the-batch", "independent-rows", "unstable", independent_rows=True)
def order_follows_the_batch(given: Given) -> Tensor:
    return given.heads_turned(given.lengths.sum())


@on_host("scores-in-float64", "result-form")
def scores_in_float64(given: Given) -> Tensor:
    return given.in_torch().double()


@on_host("scores-in-odd-rows", "result-form")
def scores_in_odd_rows(given: Given) -> Tensor:
    return torch.nn.functional.pad(given.in_torch(), (1, 0))[:, 1:]


MEMORY_FAULTS = memory_faults.controls_of(reference.flat, "weights")
