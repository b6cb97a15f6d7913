"""mHC in Triton, in fp32: a post step, a split projection, the mixes, and a collapse."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.core.declaring import target

Results = tuple[Tensor, ...]

ROUNDS = 20
EPS = tl.constexpr(1e-6)
TILE = tl.constexpr(16)
"""Tokens that are projected together."""
TILES_A_PROGRAM = tl.constexpr(2)
SQUARES = tl.constexpr(24)
"""The column of a token's 32 sums that follows its projections."""


@triton.jit
def share(comb: tl.tensor, source: tl.constexpr, to: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(comb + source * 4 + to, live, 0)


@triton.jit
def narrowed(values: tl.tensor) -> tl.tensor:
    return values.to(tl.bfloat16)


@triton.jit(do_not_specialize=["tokens"])
def post_kernel(
    x: tl.tensor, streams: tl.tensor, post: tl.tensor, comb: tl.tensor, new: tl.tensor,
    tokens: tl.tensor, hidden: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    to = tl.arange(0, 4)[None, :, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    live = token < tokens
    inside = live & (channel < hidden)
    output = tl.load(x + token * hidden + channel, inside, 0).to(tl.float32)
    total = tl.load(post + token * 4 + to, live, 0) * output
    for source in tl.static_range(4):
        old = tl.load(streams + (token * 4 + source) * hidden + channel, inside, 0)
        total += share(comb + token * 16, source, to, live) * old.to(tl.float32)
    tl.store(new + (token * 4 + to) * hidden + channel, narrowed(total), inside)


@triton.jit
def cleared(sums: tl.tensor) -> tl.tensor:
    return tl.zeros_like(sums)


@triton.jit
def products(values: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.dot(values, weights, input_precision="ieee")


@triton.jit
def end_of(split: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (split + 1) * width // tl.num_programs(1)


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    streams: tl.tensor, fn: tl.tensor, partial: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    split, mix = tl.program_id(1), tl.arange(0, 32)[None, :]
    begin, end = split * width // tl.num_programs(1), end_of(split, width)
    first = tl.program_id(0) * TILE * TILES_A_PROGRAM
    sums = tl.zeros((TILE, 32), tl.float32)
    for tile in range(first, tl.minimum(first + TILE * TILES_A_PROGRAM, tokens), TILE):
        token = (tile + tl.arange(0, TILE)[:, None]).to(tl.int64)
        sums = cleared(sums)
        for at in range(begin, end, BLOCK):
            column = at + tl.arange(0, BLOCK)
            across, down = column[None, :], column[:, None]
            values = tl.load(streams + token * width + across, (token < tokens) & (across < end), 0)
            values = values.to(tl.float32)
            weights = tl.load(fn + mix * width + down, (mix < SQUARES) & (down < end), 0)
            squares = tl.sum(values * values, 1, keep_dims=True)
            sums += tl.where(mix == SQUARES, squares, products(values, weights))
        tl.store(partial + (split * tokens + token) * 32 + mix, sums, token < tokens)


@triton.jit
def gathered(at: tl.tensor, stride: tl.tensor, live: tl.tensor, splits: tl.tensor) -> tl.tensor:
    total = tl.load(at, live, 0)
    for split in range(1, splits):
        total += tl.load(at + split * stride, live, 0)
    return total


@triton.jit
def inverse_rms(mean_square: tl.tensor, norm_eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(mean_square + norm_eps)


@triton.jit
def pre_gate(logits: tl.tensor) -> tl.tensor:
    return tl.sigmoid(logits) + EPS


@triton.jit
def softmax(logits: tl.tensor) -> tl.tensor:
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return powers / tl.sum(powers, 2, keep_dims=True)


@triton.jit
def sinkhorn(matrix: tl.tensor, rounds: tl.tensor) -> tl.tensor:
    matrix /= tl.sum(matrix, 1, keep_dims=True) + EPS
    for _ in range(1, rounds):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + EPS
        matrix /= tl.sum(matrix, 1, keep_dims=True) + EPS
    return matrix


@triton.jit(do_not_specialize=["tokens", "splits"])
def mixes_kernel(
    partial: tl.tensor, scale: tl.tensor, base: tl.tensor, pre: tl.tensor, post: tl.tensor,
    comb: tl.tensor, tokens: tl.tensor, width: tl.tensor, splits: tl.tensor, norm_eps: tl.tensor,
    rounds: tl.tensor,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None, None]
    stream = tl.arange(0, 4)[None, None, :]
    entry = tl.arange(0, 4)[None, :, None] * 4 + stream
    live, sums, stride = token < tokens, partial + token * 32, tokens * 32
    factor = inverse_rms(gathered(sums + SQUARES, stride, live, splits) / width, norm_eps)
    logits = gathered(sums + stream, stride, live, splits) * factor * tl.load(scale)
    tl.store(pre + token * 4 + stream, pre_gate(logits + tl.load(base + stream)), live)
    logits = gathered(sums + 4 + stream, stride, live, splits) * factor * tl.load(scale + 1)
    tl.store(post + token * 4 + stream, 2 * tl.sigmoid(logits + tl.load(base + 4 + stream)), live)
    square = gathered(sums + 8 + entry, stride, live, splits) * factor * tl.load(scale + 2)
    matrix = softmax(square + tl.load(base + 8 + entry)) + EPS
    tl.store(comb + token * 16 + entry, sinkhorn(matrix, rounds), live)


@triton.jit
def mean_square(values: tl.tensor, hidden: tl.tensor) -> tl.tensor:
    return tl.sum(values * values, 1, keep_dims=True) / hidden


@triton.jit
def added(total: tl.tensor, term: tl.tensor) -> tl.tensor:
    return total + term


@triton.jit(do_not_specialize=["tokens"])
def collapse_kernel(
    streams: tl.tensor, pre: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    hidden: tl.tensor, norm_eps: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (channel < hidden)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for source in tl.static_range(4):
        values = tl.load(streams + (token * 4 + source) * hidden + channel, inside, 0)
        gate = tl.load(pre + token * 4 + source, token < tokens, 0)
        total = added(total, gate * values.to(tl.float32))
    if weight is not None:
        total = total.to(tl.bfloat16).to(tl.float32)
        total *= inverse_rms(mean_square(total, hidden), norm_eps)
        total *= tl.load(weight + channel, channel < hidden, 0).to(tl.float32)
    tl.store(out + token * hidden + channel, total.to(tl.bfloat16), inside)


def splits_for(tokens: int) -> int:
    return 4 if tokens == 1 else 2


def _rows_for(streams: Tensor) -> int:
    """The interpreter pays for each operation, and little for each element."""
    return min(triton.next_power_of_2(len(streams)), 8) if streams.is_cpu else 1


def mix_back(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    tokens, _, hidden = streams.shape
    new = torch.empty_like(streams)
    if tokens:
        rows, block = _rows_for(streams), min(_padded(hidden), 4096) if x.is_cpu else 512
        grid = (triton.cdiv(tokens, rows), triton.cdiv(hidden, block))
        post_kernel[grid](x, streams, post, comb, new, tokens, hidden, rows, block)
    return new


def mixes(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Results:
    """The post mix, comb, and the pre mix."""
    tokens, width, splits = len(streams), fn.shape[1], splits_for(len(streams))
    partial = fn.new_empty((splits, tokens, 32))
    pre, post, comb = (fn.new_empty((tokens, *shape)) for shape in ((4,), (4,), (4, 4)))
    if tokens:
        tiles, block = triton.cdiv(tokens, TILE.value), min(_padded(width), 4096)
        project_kernel[triton.cdiv(tiles, TILES_A_PROGRAM.value), splits](
            streams, fn, partial, tokens, width, block if fn.is_cpu else 64
        )
        mixes_kernel[(tiles,)](
            partial, scale, base, pre, post, comb, tokens, width, splits, norm_eps, ROUNDS
        )
    return post, comb, pre


def collapse(streams: Tensor, pre: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    tokens, _, hidden = streams.shape
    out = streams.new_empty((tokens, hidden))
    if tokens:
        rows = _rows_for(streams)
        collapse_kernel[(triton.cdiv(tokens, rows),)](
            streams, pre, norm_weight, out, tokens, hidden, norm_eps, rows, _padded(hidden)
        )
    return out


def _padded(size: int) -> int:
    return int(triton.next_power_of_2(size))


_reference = functools.partial(target, "mhc", precision="float32", repeatable=True)


@_reference(name="reference/mhc-pre")
def pre_step(
    streams: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Results:
    post, comb, pre = mixes(streams, fn, scale, base, norm_eps)
    return collapse(streams, pre, norm_weight, norm_eps), post, comb


@_reference(name="reference/mhc-delayed", norm_eps=1e-20)
def delayed_step(
    x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, pre_mix: Tensor, fn: Tensor,
    scale: Tensor, base: Tensor, norm_weight: Tensor | None, norm_eps: float,
) -> Results:  # fmt: skip
    """V4.1's boundary between two sublayers."""
    new = mix_back(x, streams, post, comb)
    layer_input = collapse(new, pre_mix, norm_weight, norm_eps)
    return new, layer_input, *mixes(new, fn, scale, base, norm_eps)
