"""Three ways to give each decode token its context length and its row of the block table.

All write into buffers that stay where they are, and read nothing on the host, so they can be
captured. The steps and the launchers share this module because a control is a fresh copy of it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.records import DecodeMetadata

_SIZES = ["requests", "depth", "ratio", "width", "stride"]


@triton.jit
def context(length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """The clamp is for padding requests, which are shorter than their query."""
    return tl.maximum(length - query + place + 1, 0) // ratio


@triton.jit
def copy_row(
    rows: tl.tensor,
    token: tl.tensor,
    table: tl.tensor,
    request: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
) -> None:
    if table is not None:
        for tile in range(0, width, 1024):
            column = tile + tl.arange(0, 1024)
            blocks = tl.load(table + request * stride + column, (column < width) & live, 0)
            tl.store(rows + token * width + column, blocks, column < width)


@triton.jit
def store_context(contexts: tl.tensor, token: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    tl.store(contexts + token, tl.where(live, value, 0))


@triton.jit(do_not_specialize=_SIZES)
def uniform_kernel(
    seq_lens: tl.tensor,
    table: tl.tensor,
    contexts: tl.tensor,
    rows: tl.tensor,
    ratio: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    depth: tl.tensor,
) -> None:
    token = tl.program_id(0)
    request = token // depth
    tl.store(contexts + token, context(tl.load(seq_lens + request), depth, token % depth, ratio))
    copy_row(rows, token, table, request, token >= 0, width, stride)


@triton.jit(do_not_specialize=_SIZES)
def varlen_kernel(
    seq_lens: tl.tensor,
    table: tl.tensor,
    contexts: tl.tensor,
    rows: tl.tensor,
    ratio: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    starts: tl.tensor,
    requests: tl.tensor,
) -> None:
    token = tl.program_id(0)
    request = tl.full((), 0, tl.int32)  # how many requests end at or before this token
    for tile in range(0, requests, 128):
        each = tile + tl.arange(0, 128)
        ends = tl.load(starts + 1 + each, each < requests, 0x7FFFFFFF)
        request += tl.sum((ends <= token).to(tl.int32), 0)
    live = request < requests
    start, end = tl.load(starts + request, live, 0), tl.load(starts + request + 1, live, 0)
    length = tl.load(seq_lens + request, live, 0)
    store_context(contexts, token, context(length, end - start, token - start, ratio), live)
    copy_row(rows, token, table, request, live, width, stride)


def at_least_zero(contexts: Tensor) -> Tensor:
    return contexts.clamp_(min=0)


class Native:
    """`(requests, depth)` lengths in torch, for kernels that take a request's tokens together."""

    def __init__(self, max_tokens: int, next_n: int, device: torch.device) -> None:
        self.contexts = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self.back = torch.arange(1 - next_n, 1, dtype=torch.int32, device=device)

    def __call__(
        self,
        seq_lens: Tensor,
        num_tokens: int,
        max_query_len: int,
        compress_ratio: int,
        block_table: Tensor | None,
    ) -> DecodeMetadata:
        contexts = self.contexts[:num_tokens].view(len(seq_lens), max_query_len)
        torch.add(seq_lens[:, None], self.back[-max_query_len:], out=contexts)
        return DecodeMetadata(at_least_zero(contexts).floor_divide_(compress_ratio), block_table)


class Flattened:
    """One row for each token."""

    def __init__(
        self, max_tokens: int, compress_ratio: int, block_table_width: int, device: torch.device
    ) -> None:
        self.ratio = compress_ratio
        self.contexts = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self.rows = torch.zeros(max_tokens, block_table_width, dtype=torch.int32, device=device)

    def launch(
        self,
        kernel: triton.JITFunction,
        seq_lens: Tensor,
        num_tokens: int,
        table: Tensor | None,
        *rest: object,
    ) -> DecodeMetadata:
        contexts, rows = self.contexts[:num_tokens], self.rows[:num_tokens]
        if num_tokens:
            stride = 0 if table is None else table.stride(0)
            sizes = (self.ratio, rows.shape[1], stride)
            kernel[(len(contexts),)](seq_lens, table, contexts, rows, *sizes, *rest)
        return DecodeMetadata(contexts, None if table is None else rows)


class Uniform(Flattened):
    def __call__(
        self, seq_lens: Tensor, num_tokens: int, max_query_len: int, block_table: Tensor | None
    ) -> DecodeMetadata:
        return self.launch(uniform_kernel, seq_lens, num_tokens, block_table, max_query_len)


class Varlen(Flattened):
    def __call__(
        self, seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int, block_table: Tensor | None
    ) -> DecodeMetadata:
        rest = (query_start_loc, len(seq_lens))
        return self.launch(varlen_kernel, seq_lens, num_tokens, block_table, *rest)


native = target("metadata", name="reference/native", path="torch, (requests, next_n)")(Native)
uniform = target("metadata", name="reference/uniform", path="Triton, flattened, uniform")(Uniform)
varlen = target(
    "metadata",
    name="reference/varlen",
    path="Triton, flattened, query lengths from the device",
    device_query_lengths=True,
    varlen_graphs=True,
    prefills=True,
)(Varlen)
