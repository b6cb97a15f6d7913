"""One sparse attention kernel, with an online softmax, for one cache or two in any format.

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
def locate_v41(
    slots: tl.tensor,
    page_size: tl.tensor,
    page_stride: tl.tensor,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    page, place = slots // page_size * page_stride, slots % page_size
    if WHOLE:
        values = page + place * (VALUES + SCALES)
        scales = values + VALUES
    else:
        values = page + place * VALUES
        scales = page + page_size * VALUES + place * SCALES
    return values, scales


@triton.jit
def from_e2m1(pairs: tl.tensor, column: tl.tensor) -> tl.tensor:
    """By way of fp16 too. The even column is the low nibble."""
    codes = (pairs.to(tl.int32) >> column % 2 * 4) & 15
    half = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384


@triton.jit
def load_v41_keys(
    cache: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    page_size: tl.tensor,
    stride: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    column, slots, live = tl.arange(0, WIDTH)[None, :], slots[:, None], live[:, None]
    WHOLE: tl.constexpr = FORMAT == "v4.1-whole" or FORMAT == "v4.1-fp4-whole"
    if FORMAT == "v4.1-fp4-split" or FORMAT == "v4.1-fp4-whole":
        data, scales = locate_v41(slots, page_size, stride, 256, 32, WHOLE)
        values = from_e2m1(tl.load(cache + data + column // 2, live, 0), column)
        factors = from_e4m3(tl.load(cache + scales + column // 16, live, 0))
    else:
        data, scales = locate_v41(slots, page_size, stride, 512, 16, WHOLE)
        values = from_e4m3(tl.load(cache + data + column, live, 0))
        exponents = tl.load(cache + scales + column // 32, live, 0).to(tl.int32)
        factors = (exponents << 23).to(tl.float32, bitcast=True)
    return (values * factors).to(tl.bfloat16)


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


@triton.jit
def take_in(
    query: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    cache: tl.tensor,
    row: tl.tensor,
    length: tl.tensor,
    page_size: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carries the softmax on over one cache's keys."""
    for tile in range(0, length, KEYS):
        slots, live = load_slots(row, tile + tl.arange(0, KEYS), length)
        if FORMAT == "v4":
            keys = load_keys(cache, slots, live, page_size, stride)
        else:
            keys = load_v41_keys(cache, slots, live, page_size, stride, FORMAT)
        scores = score(query, keys, live, scale)
        higher = tl.maximum(peak, tl.max(scores, 1))
        origin = origin_for(higher)
        shares, kept = tl.exp(scores - origin[:, None]), tl.exp(peak - origin)
        total = total * kept + tl.sum(shares, 1)
        weighted = weighted * kept[:, None] + tl.dot(for_the_dot(shares), keys)
        peak = higher
    return peak, total, weighted


@triton.jit(do_not_specialize=["heads", "k", "page_size", "extra_k", "extra_page_size"])
def attention_kernel(
    q: tl.tensor,
    sink: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    q_stride: tl.tensor,
    out_stride: tl.tensor,
    cache: tl.tensor,
    indices: tl.tensor,
    lengths: tl.tensor,
    k: tl.tensor,
    page_size: tl.tensor,
    cache_stride: tl.tensor,
    indices_stride: tl.tensor,
    FORMAT: tl.constexpr,
    extra_cache: tl.tensor,
    extra_indices: tl.tensor,
    extra_lengths: tl.tensor,
    extra_k: tl.tensor,
    extra_page_size: tl.tensor,
    extra_cache_stride: tl.tensor,
    extra_indices_stride: tl.tensor,
    EXTRA_FORMAT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    real = head < heads
    cell = head[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query = tl.load(q + token * q_stride + cell, real[:, None], 0)
    peak = tl.full((HEADS,), -float("inf"), tl.float32)
    total = tl.full((HEADS,), 0, tl.float32)
    weighted = tl.full((HEADS, WIDTH), 0, tl.float32)
    peak, total, weighted = take_in(
        query, peak, total, weighted, cache, indices + token * indices_stride,
        row_length(lengths, token, k), page_size, cache_stride, scale, KEYS, FORMAT,
    )  # fmt: skip
    if extra_cache is not None:
        peak, total, weighted = take_in(
            query, peak, total, weighted, extra_cache, extra_indices + token * extra_indices_stride,
            row_length(extra_lengths, token, extra_k), extra_page_size, extra_cache_stride,
            scale, KEYS, EXTRA_FORMAT,
        )  # fmt: skip
    if sink is not None:
        total += sink_share(sink, head, real, origin_for(peak))
    result = normalise(weighted, total).to(tl.bfloat16)
    tl.store(out + token * out_stride + cell, result, real[:, None])


def keys_for_the_interpreter(k: int) -> int:
    """It pays for each operation, so two tiles: the fewest that still carry a softmax over."""
    return min(max(16, triton.next_power_of_2(k) // 2), 2048)  # Triton's largest block


def about(
    cache: Tensor | None, indices: Tensor | None, lengths: Tensor | None, format: str | None
) -> tuple[object, ...]:
    """The kernel's arguments for one cache."""
    if cache is None or indices is None:
        return None, None, None, 0, 0, 0, 0, "v4"
    sizes = (indices.shape[1], cache.shape[1], cache.stride(0), indices.stride(0))
    return cache, indices, lengths, *sizes, format or "v4"


def attend(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    format: str | None = None,
    extra_paged_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    extra_format: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """In place of `paged_kv` it takes [slots, 512] in bf16 too."""
    tokens, heads, _ = q.shape
    out = q.new_empty(q.shape) if out is None else out
    widest = max(each.shape[1] for each in (indices, extra_indices) if each is not None)
    if tokens:
        attention_kernel[(tokens, triton.cdiv(heads, HEADS.value))](
            q, sink, out, scale, heads, q.stride(0), out.stride(0),
            *about(paged_kv, indices, lengths, format),
            *about(extra_paged_kv, extra_indices, extra_lengths, extra_format),
            KEYS=keys_for_the_interpreter(widest) if q.is_cpu else 32,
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


two_caches = _reference(
    name="reference/two-caches", path="Triton online softmax, on two paged caches of any format"
)(attend)
