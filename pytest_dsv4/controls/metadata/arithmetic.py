"""Faults in a token's context length, or in its row of the block table."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.metadata.build import control, replacing
from pytest_dsv4.core.records import DecodeMetadata
from pytest_dsv4.reference.metadata import kernels


@control("native-unclamped", "padding-requests")
@replacing("at_least_zero", "Native")
def native_unclamped(contexts: torch.Tensor) -> torch.Tensor:
    return contexts


@triton.jit
def _unclamped(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    return (length - query + place + 1) // ratio


uniform_unclamped = control("uniform-unclamped", "padding-requests")(
    replacing("context", "Uniform")(_unclamped)
)
# Padding with no query tokens never reaches this kernel's arithmetic. SGLang's does.
varlen_unclamped = control("varlen-unclamped", "padding-requests", pad_length=1)(
    replacing("context", "Varlen")(_unclamped)
)
trusts_its_runner = control("trusts-its-runner", "short-lengths")(
    replacing("context", "Varlen")(_unclamped)
)


@control("excludes-itself", "context-lengths")
@replacing("context", "Uniform")
@triton.jit
def excludes_itself(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    return kernels.context(length, query, place - 1, ratio)


@control("16-bit-contexts", "long-contexts")
@replacing("context", "Uniform")
@triton.jit
def sixteen_bit_contexts(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    return kernels.context(length & 0xFFFF, query, place, ratio)


@control("compresses-first", "compress-ratio")
@replacing("context", "Uniform")
@triton.jit
def compresses_first(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    """Takes tokens away from a count of compressed entries."""
    return kernels.context(length // ratio, query, place, 1)


@control("padding-keeps-old-lengths", "reused-buffers")
@replacing("store_context", "Varlen")
@triton.jit
def padding_keeps_old_lengths(
    contexts: tl.tensor, token: tl.tensor, value: tl.tensor, live: tl.tensor
) -> None:
    tl.store(contexts + token, value, live)


@control("padding-tokens-count-up", "token-padding")
@replacing("store_context", "Varlen")
@triton.jit
def padding_tokens_count_up(
    contexts: tl.tensor, token: tl.tensor, value: tl.tensor, live: tl.tensor
) -> None:
    tl.store(contexts + token, value)


@control("table-width-as-stride", "block-table")
@replacing("copy_row", "Varlen")
@triton.jit
def table_width_as_stride(
    rows: tl.tensor,
    token: tl.tensor,
    table: tl.tensor,
    request: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
) -> None:
    kernels.copy_row(rows, token, table, request, live, width, width)


@control("table-width-made-even", "block-table")
class TableWidthMadeEven(kernels.Uniform):
    """Rounds its own rows up to an even width, and steps through the engine's table by that."""

    def __call__(
        self,
        seq_lens: torch.Tensor,
        num_tokens: int,
        max_query_len: int,
        block_table: torch.Tensor | None,
    ) -> DecodeMetadata:
        if block_table is not None and block_table.shape[1] % 2:
            block_table = block_table.as_strided(block_table.shape, (block_table.stride(0) + 1, 1))
        return super().__call__(seq_lens, num_tokens, max_query_len, block_table)


@control("compresses-its-input", "leaves-inputs", "stray-write", next_n=1, compress_ratios=4)
def compresses_its_input(seq_lens: torch.Tensor, compress_ratio: int) -> torch.Tensor:
    return seq_lens.floor_divide_(compress_ratio)
