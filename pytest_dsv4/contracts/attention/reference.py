"""One sparse attention kernel, with an online softmax, for both layouts of the cache.

A program takes 16 heads of one token, whatever the batch and however many heads there are, so
neither changes a bit. The steps and the launcher share this module because a control is a fresh
copy of it.
"""

from __future__ import annotations

import functools

import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.core.declaring import target

WIDTH = tl.constexpr(512)
FP8_WIDTH = tl.constexpr(448)
DATA_BYTES = tl.constexpr(576)
HEADS = tl.constexpr(16)


@triton.jit
def row_length(lengths: tl.tensor, token: tl.tensor, k: tl.tensor) -> tl.tensor:
    if lengths is not None:
        k = tl.minimum(tl.load(lengths + token), k)
    return k


@triton.jit
def load_slots(row: tl.tensor, entry: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The slots, and which of them are keys."""
    slots = tl.load(row + entry, entry < length, -1)
    return slots.to(tl.int64), slots >= 0


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """By way of fp16, which has the same fields and a bias 8 higher. It needs no FP8 hardware."""
    wide = codes.to(tl.uint16)
    half = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256


@triton.jit
def locate(
    slots: tl.tensor, page_size: tl.tensor, page_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of each slot's data and of its scales."""
    page, place = slots // page_size * page_stride, slots % page_size
    return page + place * DATA_BYTES, page + page_size * DATA_BYTES + place * 8


@triton.jit
def load_keys(
    cache: tl.tensor, slots: tl.tensor, live: tl.tensor, page_size: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """Zeros for what is not a key: a weight of 0 would not hide a NaN."""
    column = tl.arange(0, WIDTH)[None, :]
    live = live[:, None]
    if cache.dtype.element_ty == tl.bfloat16:
        keys = tl.load(cache + slots[:, None] * stride + column, live, 0)
    else:
        data, scales = locate(slots[:, None], page_size, stride)
        scaled = column < FP8_WIDTH
        codes = tl.load(cache + data + column, live & scaled, 0)
        exponents = tl.load(cache + scales + column // 64, live & scaled, 0).to(tl.int32)
        values = from_e4m3(codes) * (exponents << 23).to(tl.float32, bitcast=True)
        rope = (cache + data + FP8_WIDTH).to(tl.pointer_type(tl.bfloat16)) + (column - FP8_WIDTH)
        keys = tl.where(scaled, values.to(tl.bfloat16), tl.load(rope, live & ~scaled, 0))
    return keys


@triton.jit
def score(q: tl.tensor, keys: tl.tensor, live: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(live[None, :], tl.dot(q, tl.trans(keys)) * scale, -float("inf"))


@triton.jit
def origin_for(peak: tl.tensor) -> tl.tensor:
    """What to take from the scores. Before the first key the peak is -inf, which would give NaN."""
    return tl.where(peak == -float("inf"), 0, peak)


@triton.jit
def for_the_dot(shares: tl.tensor) -> tl.tensor:
    return shares.to(tl.bfloat16)


@triton.jit
def sink_share(sink: tl.tensor, head: tl.tensor, real: tl.tensor, origin: tl.tensor) -> tl.tensor:
    return tl.exp(tl.load(sink + head, real, 0) - origin)


@triton.jit
def normalise(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    return weighted / tl.where(total == 0, 1, total)[:, None]


@triton.jit(do_not_specialize=["heads", "k", "page_size"])
def attention_kernel(
    q: tl.tensor,
    cache: tl.tensor,
    indices: tl.tensor,
    lengths: tl.tensor,
    sink: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    k: tl.tensor,
    page_size: tl.tensor,
    q_stride: tl.tensor,
    cache_stride: tl.tensor,
    indices_stride: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    real = head < heads
    cell = head[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query = tl.load(q + token * q_stride + cell, real[:, None], 0)
    length = row_length(lengths, token, k)
    peak = tl.full((HEADS,), -float("inf"), tl.float32)
    total = tl.full((HEADS,), 0, tl.float32)
    weighted = tl.full((HEADS, WIDTH), 0, tl.float32)
    for tile in range(0, length, KEYS):
        slots, live = load_slots(
            indices + token * indices_stride, tile + tl.arange(0, KEYS), length
        )
        keys = load_keys(cache, slots, live, page_size, cache_stride)
        scores = score(query, keys, live, scale)
        higher = tl.maximum(peak, tl.max(scores, 1))
        origin = origin_for(higher)
        shares, kept = tl.exp(scores - origin[:, None]), tl.exp(peak - origin)
        total = total * kept + tl.sum(shares, 1)
        weighted = weighted * kept[:, None] + tl.dot(for_the_dot(shares), keys)
        peak = higher
    if sink is not None:
        total += sink_share(sink, head, real, origin_for(peak))
    result = normalise(weighted, total).to(tl.bfloat16)
    tl.store(out + token * heads * WIDTH + cell, result, real[:, None])


def keys_for_the_interpreter(k: int) -> int:
    """It pays for each operation, so two tiles: the fewest that still carry a softmax over."""
    return max(16, triton.next_power_of_2(k) // 2)


def attend(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
) -> Tensor:
    """`cache` is [slots, 512] in bf16, or [pages, page size, 1, 584] in bytes."""
    tokens, heads, _ = q.shape
    out = q.new_empty(q.shape)
    if tokens:
        attention_kernel[(tokens, triton.cdiv(heads, HEADS.value))](
            q, cache, indices, lengths, sink, out, scale, heads, indices.shape[1], cache.shape[1],
            q.stride(0), cache.stride(0), indices.stride(0),
            KEYS=32 if q.is_cuda else keys_for_the_interpreter(indices.shape[1]),
            num_warps=8,
            num_stages=1,
        )  # fmt: skip
    return out


def on_either_cache(
    q: Tensor,
    kv: Tensor | None,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
) -> Tensor:
    return attend(q, paged_kv if kv is None else kv, indices, scale, lengths, sink)


_reference = functools.partial(
    target, "attention", repeatable=True, independent_rows=True, same_bits_when_padded=True
)


@_reference(name="reference/attention", path="Triton online softmax, on a bf16 cache")
def dense(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
) -> Tensor:
    return attend(q, kv, indices, scale, lengths, sink)


@_reference(name="reference/paged-attention", path="Triton online softmax, on the paged FP8 cache")
def paged(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
) -> Tensor:
    return attend(q, paged_kv, indices, scale, lengths, sink)
