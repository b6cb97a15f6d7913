"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.mutants import mutant
from pytest_dsv4.contracts.router import reference
from pytest_dsv4.harness.run import accelerator

control = functools.partial(mutants.control, "router", of=reference.route)
variant = functools.partial(mutants.variant, "router", of=reference.route)

Routed = tuple[Tensor, Tensor]


# Faults in the scores, the weights and the packed words


@control("naive-softplus", "low-logits", step="sqrt_softplus")
@triton.jit
def naive_softplus(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.where(x > 20, x, tl.log(1 + tl.exp(x))))


@control("softplus-overflows", "high-logits", step="sqrt_softplus")
@triton.jit
def softplus_overflows(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(libdevice.log1p(tl.exp(x)))


@control("minus-inf-gives-nan", "infinite-logits", step="sqrt_softplus")
@triton.jit
def minus_inf_gives_nan(x: tl.tensor) -> tl.tensor:
    """Takes the positive part as the mean of x and |x|."""
    return tl.sqrt(x * 0.5 + tl.abs(x) * 0.5 + libdevice.log1p(tl.exp(-tl.abs(x))))


@triton.jit
def lose_five_bits(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & -32).to(tl.float32, bitcast=True)


@control("scores-lose-five-bits", "weights", step="sqrt_softplus")
@triton.jit
def scores_lose_five_bits(x: tl.tensor) -> tl.tensor:
    return lose_five_bits(reference.sqrt_softplus(x))


@control("divides-by-zero", "vanishing-scores", step="weigh")
@triton.jit
def divides_by_zero(scores: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return scores / tl.sum(scores, 1, keep_dims=True) * scale


@control("sum-floored-at-1", "magnitudes", step="weigh")
@triton.jit
def sum_floored_at_1(scores: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return scores / tl.maximum(tl.sum(scores, 1, keep_dims=True), 1) * scale


@control("scales-before-the-sum", "weights", step="weigh")
@triton.jit
def scales_before_the_sum(scores: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return reference.weigh(scores * scale, 1)


@control("bias-in-weights", "bias")
def bias_in_weights(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    _, ids = reference.route(logits, bias, top_k, scale)
    keys = (torch.nn.functional.softplus(logits.float()).sqrt() + bias).gather(1, ids.long())
    return keys / keys.sum(1, keepdim=True) * scale, ids


@control("weights-in-rank-order", "bias-ties")
def weights_in_rank_order(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    """Takes the order of the keys for that of the scores."""
    weights, ids = reference.route(logits, bias, top_k, scale)
    return weights.sort(descending=True).values, ids


@control("bias-cast-to-bfloat16", "bias-precision", step="keys_of")
@triton.jit
def bias_cast_to_bfloat16(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return reference.keys_of(scores, bias.to(tl.bfloat16).to(tl.float32), exists)


@control("scores-in-the-logits-type", "bfloat16", step="load_scores")
@triton.jit
def scores_in_the_logits_type(
    address: tl.tensor, mask: tl.tensor, SCORING: tl.constexpr
) -> tl.tensor:
    return reference.load_scores(address, mask, SCORING).to(address.dtype.element_ty).to(tl.float32)


@control("packed-truncates", "packed", step="pack")
@triton.jit
def packed_truncates(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return (ids << 16) | (weights.to(tl.int32, bitcast=True) >> 16)


@control("packed-rounds-half-up", "packed", step="pack")
@triton.jit
def packed_rounds_half_up(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return (ids << 16) | ((weights.to(tl.int32, bitcast=True) + 0x8000) >> 16)


@control("packed-sign-extends", "padded-rows", step="pack")
@triton.jit
def packed_sign_extends(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """The -1 of a padded row fills the whole word."""
    return reference.pack(ids, weights) | (ids >> 16)


# Faults in choosing the experts


@control("first-256-experts-only", "top-experts", step="keys_of")
@triton.jit
def first_256_experts_only(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return reference.keys_of(scores, bias, exists & (tl.arange(0, exists.shape[1])[None, :] < 256))


@control("ignores-the-bias", "bias", step="keys_of")
@triton.jit
def ignores_the_bias(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return reference.keys_of(scores, 0.0, exists)


@control("id-shares-the-key", "near-ties", step="keys_of")
@triton.jit
def id_shares_the_key(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Gives up a key's low nine bits, as one reduction over key and id together would."""
    return reference.keys_of(scores, bias, exists) & -512


@control("spare-lanes-hold-zero", "odd-experts", step="keys_of")
@triton.jit
def spare_lanes_hold_zero(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(exists, reference.keys_of(scores, bias, exists), 0)


@control("taken-becomes-minus-1e30", "extreme-bias", step="without")
@triton.jit
def taken_becomes_minus_1e30(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(expert == taken, -0x7149F2CA, keys)


@control("taken-becomes-minus-inf", "non-finite-bias", step="without")
@triton.jit
def taken_becomes_minus_inf(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(expert == taken, -0x7F800000, keys)


@control("nan-repeats-an-expert", "nan-logits", step="keys_of")
@triton.jit
def nan_repeats_an_expert(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """NaN loses every comparison, so it looks like an expert that is gone."""
    return reference.keys_of(scores, bias, exists & (scores == scores))


@control("removes-by-value", "ties", step="without")
@triton.jit
def removes_by_value(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(keys == tl.max(keys, 1, keep_dims=True), reference.GONE, keys)


@triton.jit
def highest_of_the_best(keys: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return -reference.best_expert(keys, -expert)


ties_against_claim = control(
    "router-ties-against-claim", "tie-rule", step="best_expert", ties="lowest"
)(highest_of_the_best)
route_highest_ties = mutant(reference.route, best_expert=highest_of_the_best)


@control("ties-go-to-the-higher-score", "bias-tie-rule", ties="lowest")
def ties_go_to_the_higher_score(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    """Equal experts still go by id, so only a tie that the bias makes shows this."""
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    by_score = scores.argsort(dim=1, descending=True, stable=True)
    by_key = (scores + bias).gather(1, by_score).argsort(dim=1, descending=True, stable=True)
    ids = by_score.gather(1, by_key[:, :top_k])
    taken = scores.gather(1, ids)
    return taken / taken.sum(1, keepdim=True) * scale, ids


@control("ties-follow-the-batch", "independent-rows")
def ties_follow_the_batch(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    """Each choice is legal, but which one is made depends on the batch's other rows."""
    lowest = reference.route(logits, bias, top_k, scale)
    highest = route_highest_ties(logits, bias, top_k, scale)
    odd = lowest[1].sum() % 2 == 1
    return torch.where(odd, highest[0], lowest[0]), torch.where(odd, highest[1], lowest[1])


class AlternatingTies:
    """Right, but takes other ties on every second call, as racing atomics might."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
        self._calls += 1
        route = reference.route if self._calls % 2 else route_highest_ties
        return route(logits, bias, top_k, scale)


@control("router-ties-change", "repeatable", "unstable", repeatable=True)
class TiesChange(AlternatingTies):
    pass


# Faults in which rows are routed, where they are read, and what is written


@control("one-row-too-many-is-live", "padded-rows", step="is_live")
@triton.jit
def one_row_too_many_is_live(row: tl.tensor, rows: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    return reference.is_live(row - 1, rows - 1, live_rows)


@control("padding-multiplied-away", "padded-rows")
def padding_multiplied_away(
    logits: Tensor, bias: Tensor, top_k: int, scale: float, live_rows: Tensor | None
) -> Routed:
    """Routes every row, and multiplies by a mask, which leaves NaN as it is."""
    weights, ids = reference.route(logits, bias, top_k, scale)
    if live_rows is None:
        return weights, ids
    live = torch.arange(len(logits), device=logits.device)[:, None] < live_rows
    return weights * live, ids.where(live, -1)


@control("routes-32-rows", "many-rows", step="is_live")
@triton.jit
def routes_32_rows(row: tl.tensor, rows: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    return reference.is_live(row, tl.minimum(rows, 32), live_rows)


@control("reshapes-no-rows", "no-rows", "exception")
def reshapes_no_rows(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    return reference.route(logits.view(len(logits), -1), bias, top_k, scale)


@control("assumes-dense-logits", "strides")
def assumes_dense_logits(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    return reference.route(logits.as_strided(logits.shape, (len(bias), 1)), bias, top_k, scale)


@control("assumes-dense-bias", "strides")
def assumes_dense_bias(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    return reference.route(logits, bias.as_strided(bias.shape, (1,)), top_k, scale)


@control("assumes-dense-packed", "strides", "stray-write")
def assumes_dense_packed(
    logits: Tensor, bias: Tensor, top_k: int, scale: float, packed: Tensor | None
) -> Routed:
    dense = None if packed is None else packed.as_strided(packed.shape, (top_k, 1))
    return reference.route(logits, bias, top_k, scale, packed=dense)


@control("scores-in-place", "leaves-inputs", "stray-write")
def scores_in_place(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    routed = reference.route(logits, bias, top_k, scale)
    logits.copy_(torch.nn.functional.softplus(logits).sqrt())
    return routed


@control("returns-recycled-memory", "reused-buffers")
class ReturnsRecycledMemory:
    """Launches only once, and after that returns memory that held the first result."""

    def __init__(self) -> None:
        self._routed: Routed | None = None

    def __call__(self, logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
        self._routed = self._routed or reference.route(logits, bias, top_k, scale)
        return self._routed


# Faults that show only on a busy stream, in a graph, or under PDL


@control("skips-the-wait", "pdl-wait", step="await_producer")
@triton.jit
def skips_the_wait(WAITS: tl.constexpr) -> None:
    pass


@triton.jit
def load_then_wait(address: tl.tensor, mask: tl.tensor, WAITS: tl.constexpr) -> tl.tensor:
    bias = tl.load(address, mask, 0).to(tl.float32)
    reference.await_producer(WAITS)
    return bias


bias_before_the_wait = control(
    "bias-before-the-wait", "pdl-bias", produced_bias=True, step="first_load"
)(load_then_wait)


@control("other-ties-under-pdl", "pdl-bits", "unstable", repeatable=True)
def other_ties_under_pdl(
    logits: Tensor, bias: Tensor, top_k: int, scale: float, pdl: bool | None
) -> Routed:
    if pdl:
        return route_highest_ties(logits, bias, top_k, scale)
    return reference.route(logits, bias, top_k, scale, pdl=pdl)


@control("other-ties-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_ties_in_graphs(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    highest = route_highest_ties(logits, bias, top_k, scale)
    if accelerator.is_capturing():
        return highest
    return reference.route(logits, bias, top_k, scale)


@control("live-rows-frozen-at-capture", "graph-replay", requires="live_rows")
class LiveRowsFrozenAtCapture:
    """Reads the count on the host, and passes it as a scalar, which the graph keeps."""

    def plan(self, live_rows: Tensor) -> None:
        self._count = int(live_rows)

    def __call__(self, logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
        count = logits.new_full((), self._count, dtype=torch.int32)
        return reference.route(logits, bias, top_k, scale, count)


@control("bias-cached-before-capture", "graph-replay")
class BiasCachedBeforeCapture:
    def __init__(self) -> None:
        self._bias: Tensor | None = None

    def __call__(self, logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
        if self._bias is None:
            self._bias = bias.to(torch.float32, copy=True)
        return reference.route(logits, self._bias, top_k, scale)


@control("routes-on-the-default-stream", "current-stream", devices="cuda")
def routes_on_the_default_stream(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return reference.route(logits, bias, top_k, scale)


# Faults in hash routing


@control("hashes-the-row-number", "hash", step="listed_experts", of=reference.route_by_hash)
@triton.jit
def hashes_the_row_number(
    table: tl.tensor,
    token_ids: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    top_k: tl.tensor,
) -> tl.tensor:
    return tl.load(table + row % 1000 * top_k + slot, mask, -1).to(tl.int32)


def in_torch(logits: Tensor, ids: Tensor, scale: float, bias: Tensor | int = 0) -> Routed:
    """The weights of these experts, for the sizes that are too large for Triton's interpreter."""
    taken = (_scores(logits) + bias).gather(1, ids.long())
    return taken * (scale / (taken.sum(1, keepdim=True) + 1e-20)), ids.int()


def _scores(logits: Tensor) -> Tensor:
    return torch.nn.functional.softplus(logits.float()).sqrt()


@control("hash-weights-take-the-bias", "hash", requires="hash_table")
def hash_weights_take_the_bias(
    logits: Tensor, bias: Tensor, token_ids: Tensor, hash_table: Tensor, scale: float
) -> Routed:
    return in_torch(logits, hash_table[token_ids], scale, bias)


@control("hash-takes-a-naive-softplus", "hash-low-logits")
def hash_takes_a_naive_softplus(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    token_ids: Tensor,
    hash_table: Tensor | None,
) -> Routed:
    if hash_table is None:
        return reference.route(logits, bias, top_k, scale)
    ids = hash_table[token_ids]
    taken = (1 + logits.float().exp()).log().sqrt().gather(1, ids.long())
    return taken * (scale / (taken.sum(1, keepdim=True) + 1e-20)), ids


@control("hash-weights-have-no-floor", "hash-floor")
def hash_weights_have_no_floor(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    token_ids: Tensor,
    hash_table: Tensor | None,
) -> Routed:
    if hash_table is None:
        return reference.route(logits, bias, top_k, scale)
    ids = hash_table[token_ids]
    taken = _scores(logits).gather(1, ids.long())
    return taken / taken.sum(1, keepdim=True) * scale, ids


def _read_as_int32(tensor: Tensor) -> Tensor:
    """What a kernel finds there that takes it for int32."""
    return tensor.flatten().view(torch.int32)[: tensor.numel()].view(tensor.shape)


@control("token-ids-read-as-the-table-is", "mixed-indices")
def token_ids_read_as_the_table_is(
    logits: Tensor, token_ids: Tensor, hash_table: Tensor, scale: float
) -> Routed:
    tokens = _read_as_int32(token_ids) if hash_table.dtype == torch.int32 else token_ids
    return in_torch(logits, hash_table[tokens], scale)


@control("table-read-as-the-token-ids-are", "mixed-indices")
def table_read_as_the_token_ids_are(
    logits: Tensor, token_ids: Tensor, hash_table: Tensor, scale: float
) -> Routed:
    table = _read_as_int32(hash_table) if token_ids.dtype == torch.int32 else hash_table
    return in_torch(logits, table[token_ids], scale)


@triton.jit
def look_up(table: tl.tensor, token_ids: tl.tensor, ids: tl.tensor, top_k: tl.tensor) -> None:
    row, slot = tl.program_id(0), tl.program_id(1)
    token = tl.load(token_ids + row).to(tl.int64)
    tl.store(ids + row * top_k + slot, tl.load(table + token * top_k + slot))


def without_padding(routed: Routed, live_rows: Tensor | None) -> Routed:
    weights, ids = routed
    if live_rows is None:
        return routed
    live = torch.arange(len(ids), device=ids.device)[:, None] < live_rows
    return weights.where(live, 0), ids.where(live, -1)


@control("masks-after-the-lookup", "wild-token-ids", "crash")
def masks_after_the_lookup(
    logits: Tensor, token_ids: Tensor, hash_table: Tensor, scale: float, live_rows: Tensor | None
) -> Routed:
    """Nothing that it reads for a padded row is used, so every result that it gives is right."""
    ids = hash_table.new_empty((len(logits), hash_table.shape[1]))
    look_up[tuple(ids.shape)](hash_table, token_ids, ids, ids.shape[1])
    return without_padding(in_torch(logits, ids.clamp(0, logits.shape[1] - 1), scale), live_rows)


# Faults in the shared expert's column

_shared_control = functools.partial(control, shared_experts=1)


def _routed(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    return in_torch(logits, (_scores(logits) + bias).topk(top_k).indices, scale)


def appended(routed: Routed, expert: int, weight: float = 1) -> Routed:
    weights, ids = routed
    pad = torch.nn.functional.pad
    return pad(weights, (0, 1), value=weight), pad(ids, (0, 1), value=expert)


@_shared_control("shared-id-counts-spare-lanes", "shared-experts")
def shared_id_counts_spare_lanes(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    """Right for 256 experts, and 512 for 384."""
    return appended(_routed(logits, bias, top_k, scale), triton.next_power_of_2(len(bias)))


@_shared_control("shared-weight-is-scaled", "shared-experts")
def shared_weight_is_scaled(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    return appended(_routed(logits, bias, top_k, scale), len(bias), scale)


@_shared_control("shared-weight-is-the-routed-sum", "shared-weight")
def shared_weight_is_the_routed_sum(
    logits: Tensor, bias: Tensor, top_k: int, scale: float
) -> Routed:
    weights, ids = appended(_routed(logits, bias, top_k, scale), len(bias))
    weights[:, -1] = weights[:, :-1].sum(1) / scale
    return weights, ids


@_shared_control("no-rows-have-no-shared-column", "shared-no-rows")
def no_rows_have_no_shared_column(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    routed = _routed(logits, bias, top_k, scale)
    return appended(routed, len(bias)) if len(logits) else routed


@_shared_control("padding-keeps-the-shared-expert", "shared-padding")
def padding_keeps_the_shared_expert(
    logits: Tensor, bias: Tensor, top_k: int, scale: float, live_rows: Tensor | None
) -> Routed:
    return appended(without_padding(_routed(logits, bias, top_k, scale), live_rows), len(bias))


@_shared_control("shared-column-written-once", "shared-padding")
class SharedColumnWrittenOnce:
    """It keeps its buffers, so what is masked for one call stays masked."""

    def __init__(self) -> None:
        self._kept: Routed | None = None

    def __call__(
        self, logits: Tensor, bias: Tensor, top_k: int, scale: float, live_rows: Tensor | None
    ) -> Routed:
        routed = _routed(logits, bias, top_k, scale)
        weights, ids = self._kept or appended(routed, len(bias))
        weights[:, :-1], ids[:, :-1] = routed
        self._kept = without_padding((weights, ids), live_rows)
        return self._kept[0].clone(), self._kept[1].clone()


@_shared_control("shared-column-frozen-at-capture", "shared-replay", requires="live_rows")
class SharedColumnFrozenAtCapture:
    """Fills it for as many rows as the host knows to be live."""

    def plan(self, live_rows: Tensor) -> None:
        self._count = int(live_rows)

    def __call__(
        self, logits: Tensor, bias: Tensor, top_k: int, scale: float, live_rows: Tensor
    ) -> Routed:
        routed = without_padding(_routed(logits, bias, top_k, scale), live_rows)
        weights, ids = appended(routed, -1, 0)
        weights[: self._count, -1].fill_(1)
        ids[: self._count, -1].fill_(len(bias))
        return weights, ids


# Faults in a prefill's batch, and in the result's form


@control("grid-of-4096-rows", "prefill-rows")
def grid_of_4096_rows(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    logits = logits[torch.arange(len(logits), device=logits.device) % 4096]
    return _routed(logits, bias, top_k, scale)


@control("weights-in-float64", "result-form")
def weights_in_float64(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    weights, ids = reference.route(logits, bias, top_k, scale)
    return weights.double(), ids


@control("ids-of-a-wider-buffer", "result-form")
def ids_of_a_wider_buffer(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    """As the first columns of a sort are."""
    weights, ids = reference.route(logits, bias, top_k, scale)
    return weights, ids.repeat(1, 2)[:, :top_k]


@control("int64-ids-for-an-int32-reader", "result-form", id_dtypes="int32")
def int64_ids_for_an_int32_reader(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> Routed:
    weights, ids = reference.route(logits, bias, top_k, scale)
    return weights, ids.long()


MEMORY_FAULTS = memory_faults.controls_of(reference.route, "logits")
