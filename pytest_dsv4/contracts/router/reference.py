"""One fused router kernel and its launch, and one kernel that routes by hash.

Keys are ranked as integers, NaN last and the lowest id first among equals, so every run gives the
same bits. The steps and the launcher share this module because a control is a fresh copy of it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from pytest_dsv4.core.declaring import target
from pytest_dsv4.harness.run import accelerator

GONE = tl.constexpr(-(2**31))
"""The key of an expert that is taken, or does not exist. It lies below NaN's."""


@triton.jit
def await_producer(WAITS: tl.constexpr) -> None:
    if WAITS:
        tl.extra.cuda.gdc_wait()


@triton.jit
def first_load(address: tl.tensor, mask: tl.tensor, WAITS: tl.constexpr) -> tl.tensor:
    """The bias. It comes after the wait, since the kernel before may have written it."""
    await_producer(WAITS)
    return tl.load(address, mask, 0).to(tl.float32)


@triton.jit
def is_live(row: tl.tensor, rows: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    live = row < rows
    if live_rows is not None:
        live &= row < tl.load(live_rows)
    return live


@triton.jit
def sqrt_softplus(x: tl.tensor) -> tl.tensor:
    """`exp` cannot overflow here, and `log1p` keeps what adding 1 would round away."""
    return tl.sqrt(tl.where(x < 0, 0, x) + libdevice.log1p(tl.exp(-tl.abs(x))))


@triton.jit
def load_scores(address: tl.tensor, mask: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    logits = tl.load(address, mask, 0).to(tl.float32)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = sqrt_softplus(logits)
    return scores


@triton.jit
def keys_of(scores: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Integers that sort as `scores + bias` does."""
    keys = scores + bias
    bits = keys.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return tl.where(exists, tl.where(keys == keys, ordered, GONE + 1), GONE)


@triton.jit
def best_expert(keys: tl.tensor, expert: tl.tensor) -> tl.tensor:
    best = keys == tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(best, expert, 0x7FFFFFFF), 1, keep_dims=True)


@triton.jit
def without(keys: tl.tensor, expert: tl.tensor, taken: tl.tensor) -> tl.tensor:
    return tl.where(expert == taken, GONE, keys)


@triton.jit
def weigh(scores: tl.tensor, scale: tl.tensor) -> tl.tensor:
    total = tl.sum(scores, 1, keep_dims=True)
    return scores / tl.where(total > 0, total, 1) * scale


@triton.jit
def with_shared(
    ids: tl.tensor, weights: tl.tensor, live: tl.tensor, rank: tl.tensor, experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`rank` counts from the first column past the routed ones."""
    shared = live & (rank >= 0)
    return tl.where(shared, experts + rank, ids), tl.where(shared, 1.0, weights)


@triton.jit
def pack(ids: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return (ids << 16) | weights.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit(do_not_specialize=["rows", "packed_stride"])
def router_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    live_rows: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    bias_stride: tl.tensor,
    packed_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCORING: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    WAITS: tl.constexpr,
    SIGNALS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, slot = tl.arange(0, LANES)[None, :], tl.arange(0, SLOTS)[None, :]
    exists = expert < EXPERTS  # a constant, so the compiler drops the lanes past it
    shift = first_load(bias + expert * bias_stride, exists, WAITS)
    live = is_live(row, rows, live_rows)
    first = logits + row.to(tl.int64) * row_stride
    keys = keys_of(
        load_scores(first + expert * column_stride, live & exists, SCORING), shift, exists
    )
    chosen = tl.full((ROWS, SLOTS), -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        taken = best_expert(keys, expert)
        chosen = tl.where(live & (slot == rank), taken, chosen)
        keys = without(keys, expert, taken)
    if SIGNALS:
        tl.extra.cuda.gdc_launch_dependents()
    # Scoring the few winners again costs less than a third reduction for each.
    scores = load_scores(first + chosen * column_stride, chosen >= 0, SCORING)
    shares = weigh(tl.where(chosen >= 0, scores, 0), scale)
    if COLUMNS > TOP_K:
        chosen, shares = with_shared(chosen, shares, live, slot - TOP_K, EXPERTS)
    stored = (row < rows) & (slot < COLUMNS)
    tl.store(weights + row * COLUMNS + slot, shares, stored)
    tl.store(ids + row * COLUMNS + slot, chosen, stored)
    if packed is not None:
        tl.store(packed + row * packed_stride + slot, pack(chosen, shares), stored)


def has_pdl(arch: int) -> bool:
    return arch >= 90


def is_exempt(arch: int, rows: int, experts: int, top_k: int, scoring: str) -> bool:
    """Engines found this one launch faster without PDL, beside the work that it overlaps."""
    return (arch, scoring, experts, top_k) == (103, "sqrtsoftplus", 384, 6) and rows <= 8


def switches(pdl: bool) -> dict[str, bool]:
    """One decision sets all three."""
    return {"launch_pdl": pdl, "WAITS": pdl, "SIGNALS": pdl}


def route(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    live_rows: Tensor | None = None,
    packed: Tensor | None = None,
    pdl: bool | None = None,
    scoring: str = "sqrtsoftplus",
    arch: int | None = None,
    shared_experts: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`pdl` overrides the policy, and `arch` the architecture that the policy sees."""
    (rows, experts), columns = logits.shape, top_k + (shared_experts or 0)
    weights = logits.new_empty((rows, columns), dtype=torch.float32)
    ids = logits.new_empty((rows, columns), dtype=torch.int32)
    if pdl is None:
        arch = accelerator.nvidia_architecture(logits.device) if arch is None else arch
        pdl = has_pdl(arch) and not is_exempt(arch, rows, experts, top_k, scoring)
    # The interpreter pays for each operation, and little for each element.
    per_program = 16 if logits.is_cpu else 1
    if rows:
        router_kernel[(triton.cdiv(rows, per_program),)](
            logits, bias, live_rows, weights, ids, packed, rows, scale,
            *logits.stride(), bias.stride(0), 0 if packed is None else packed.stride(0),
            EXPERTS=experts,
            TOP_K=top_k,
            COLUMNS=columns,
            SCORING=scoring,
            ROWS=per_program,
            LANES=triton.next_power_of_2(experts),
            SLOTS=triton.next_power_of_2(columns),
            num_warps=1,
            **switches(pdl),
        )  # fmt: skip
    return weights, ids


router = target(
    "router",
    name="reference/router",
    path="one fused Triton kernel",
    ties="lowest",
    repeatable=True,
    produced_bias=True,
)(route)


@target(
    "launch",
    name="reference/launch",
    path="the launch of reference/router",
    scorings=("sqrtsoftplus", "sigmoid"),
    pdl_from_sm90=True,
    sm103_exemption=True,
)
def launch(arch: int, logits: Tensor, bias: Tensor, top_k: int, scoring: str) -> None:
    route(logits, bias, top_k, 1.5, scoring=scoring, arch=arch)


@triton.jit
def listed_experts(
    table: tl.tensor,
    token_ids: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    top_k: tl.tensor,
) -> tl.tensor:
    token = tl.load(token_ids + row + 0 * slot, mask, 0).to(tl.int64)
    return tl.load(table + token * top_k + slot, mask, -1).to(tl.int32)


@triton.jit(do_not_specialize=["rows", "experts"])
def hash_kernel(
    logits: tl.tensor,
    token_ids: tl.tensor,
    table: tl.tensor,
    live_rows: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    scale: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    slot = tl.arange(0, SLOTS)[None, :]
    live = is_live(row, rows, live_rows)
    routed = live & (slot < TOP_K)
    chosen = listed_experts(table, token_ids, row, slot, routed, TOP_K)
    first = logits + row.to(tl.int64) * row_stride
    scores = load_scores(first + chosen * column_stride, routed, "sqrtsoftplus")
    shares = weigh(tl.where(routed, scores, 0), scale)
    if COLUMNS > TOP_K:
        chosen, shares = with_shared(chosen, shares, live, slot - TOP_K, experts)
    stored = (row < rows) & (slot < COLUMNS)
    tl.store(weights + row * COLUMNS + slot, shares, stored)
    tl.store(ids + row * COLUMNS + slot, chosen, stored)


def route_by_hash(
    logits: Tensor,
    token_ids: Tensor,
    hash_table: Tensor,
    scale: float,
    live_rows: Tensor | None,
    shared_experts: int | None = None,
) -> tuple[Tensor, Tensor]:
    (rows, experts), top_k = logits.shape, hash_table.shape[1]
    columns = top_k + (shared_experts or 0)
    weights = logits.new_empty((rows, columns), dtype=torch.float32)
    ids = logits.new_empty((rows, columns), dtype=torch.int32)
    if rows:
        hash_kernel[(triton.cdiv(rows, 16),)](
            logits, token_ids, hash_table, live_rows, weights, ids, rows, experts, scale,
            *logits.stride(),
            TOP_K=top_k,
            COLUMNS=columns,
            SLOTS=triton.next_power_of_2(columns),
        )  # fmt: skip
    return weights, ids


hash_router = target(
    "router",
    name="reference/hash-router",
    path="a Triton kernel that looks each token's experts up",
    views=("row-stride", "column-stride"),
    repeatable=True,
)(route_by_hash)
