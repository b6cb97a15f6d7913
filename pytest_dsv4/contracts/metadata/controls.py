"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.metadata import reference
from pytest_dsv4.core.records import DecodeMetadata

control = functools.partial(mutants.control, "metadata")
variant = functools.partial(mutants.variant, "metadata")


# Faults in a token's context length, or in its row of the block table


@control("native-unclamped", "padding-requests", step="at_least_zero", of=reference.Native)
def native_unclamped(contexts: Tensor) -> Tensor:
    return contexts


@triton.jit
def _unclamped(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    return (length - query + place + 1) // ratio


uniform_unclamped = control(
    "uniform-unclamped", "padding-requests", step="context", of=reference.Uniform
)(_unclamped)
# Padding with no query tokens never reaches this kernel's arithmetic. SGLang's does.
varlen_unclamped = control(
    "varlen-unclamped", "padding-requests", pad_length=1, step="context", of=reference.Varlen
)(_unclamped)
trusts_its_runner = control(
    "trusts-its-runner", "short-lengths", step="context", of=reference.Varlen
)(_unclamped)


@control("excludes-itself", "context-lengths", step="context", of=reference.Uniform)
@triton.jit
def excludes_itself(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    return reference.context(length, query, place - 1, ratio)


@control("16-bit-contexts", "long-contexts", step="context", of=reference.Uniform)
@triton.jit
def sixteen_bit_contexts(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    return reference.context(length & 0xFFFF, query, place, ratio)


@control("compresses-first", "compress-ratio", step="context", of=reference.Uniform)
@triton.jit
def compresses_first(
    length: tl.tensor, query: tl.tensor, place: tl.tensor, ratio: tl.tensor
) -> tl.tensor:
    """Takes tokens away from a count of compressed entries."""
    return reference.context(length // ratio, query, place, 1)


@control("padding-keeps-old-lengths", "reused-buffers", step="store_context", of=reference.Varlen)
@triton.jit
def padding_keeps_old_lengths(
    contexts: tl.tensor, token: tl.tensor, value: tl.tensor, live: tl.tensor
) -> None:
    tl.store(contexts + token, value, live)


@control("padding-tokens-count-up", "token-padding", step="store_context", of=reference.Varlen)
@triton.jit
def padding_tokens_count_up(
    contexts: tl.tensor, token: tl.tensor, value: tl.tensor, live: tl.tensor
) -> None:
    tl.store(contexts + token, value)


@control("table-width-as-stride", "block-table", step="copy_row", of=reference.Varlen)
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
    reference.copy_row(rows, token, table, request, live, width, width)


@control("table-width-made-even", "block-table")
class TableWidthMadeEven(reference.Uniform):
    """Rounds its own rows up to an even width, and steps through the engine's table by that."""

    def __call__(
        self, seq_lens: Tensor, num_tokens: int, max_query_len: int, block_table: Tensor | None
    ) -> DecodeMetadata:
        if block_table is not None and block_table.shape[1] % 2:
            block_table = block_table.as_strided(block_table.shape, (block_table.stride(0) + 1, 1))
        return super().__call__(seq_lens, num_tokens, max_query_len, block_table)


@control("returns-a-dense-view-of-the-table", "strides")
def returns_a_dense_view_of_the_table(
    seq_lens: Tensor, next_n: int, block_table: Tensor | None
) -> DecodeMetadata:
    if block_table is not None:
        block_table = block_table.as_strided(block_table.shape, (block_table.shape[1], 1))
    contexts = seq_lens[:, None] + torch.arange(1 - next_n, 1, device=seq_lens.device)
    return DecodeMetadata(contexts.clamp(min=0), block_table)


@control("compresses-its-input", "leaves-inputs", "stray-write", next_n=1, compress_ratios=4)
def compresses_its_input(seq_lens: Tensor, compress_ratio: int) -> Tensor:
    return seq_lens.floor_divide_(compress_ratio)


# Faults in what the host assumes about a batch's shape


class Lengths:
    """The reference's flattened kernels, with no block table, for host code to choose between."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.buffers = reference.Flattened(max_tokens, 1, 0, device)

    def uniform(self, seq_lens: Tensor, num_tokens: int, depth: int) -> DecodeMetadata:
        return self.buffers.launch(reference.uniform_kernel, seq_lens, num_tokens, None, depth)

    def varlen(self, seq_lens: Tensor, num_tokens: int, starts: Tensor) -> DecodeMetadata:
        rest = (starts, len(seq_lens))
        return self.buffers.launch(reference.varlen_kernel, seq_lens, num_tokens, None, *rest)


@control("ragged-as-uniform", "ragged-batches", ragged=True)
class RaggedAsUniform(reference.Uniform):
    pass


@control("always-next-n-deep", "shallow-steps")
class AlwaysNextNDeep(Lengths):
    def __call__(
        self, seq_lens: Tensor, num_tokens: int, next_n: int, max_query_len: int
    ) -> DecodeMetadata:
        return self.uniform(seq_lens, num_tokens, next_n)


class _Varlen(Lengths):
    def __call__(
        self, seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int
    ) -> DecodeMetadata:
        return self.varlen(seq_lens, num_tokens, query_start_loc)


@control("sized-by-requests", "large-buckets")
class SizedByRequests(_Varlen):
    def __init__(self, max_requests: int, device: torch.device) -> None:
        super().__init__(max_requests, device)


@control("sized-by-full-requests", "oversized-buckets")
class SizedByFullRequests(_Varlen):
    def __init__(self, max_requests: int, next_n: int, device: torch.device) -> None:
        super().__init__(max_requests * next_n, device)


@control("divides-by-no-requests", "no-tokens", "exception")
class DividesByNoRequests(Lengths):
    def __call__(self, seq_lens: Tensor, num_tokens: int) -> DecodeMetadata:
        return self.uniform(seq_lens, num_tokens, num_tokens // len(seq_lens))


@control("idle-returns-early", "only-padding")
class IdleReturnsEarly(Lengths):
    def __call__(
        self,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        num_tokens: int,
    ) -> DecodeMetadata:
        if not query_start_loc_cpu[-1]:
            return DecodeMetadata(self.buffers.contexts[:num_tokens])
        return self.varlen(seq_lens, num_tokens, query_start_loc)


class ChoosesOnTheHost(Lengths):
    """Takes the uniform kernel if the CPU's copy looks uniform. Right, until it claims more."""

    def __call__(
        self,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        num_tokens: int,
    ) -> DecodeMetadata:
        depths = set(query_start_loc_cpu.diff().tolist())
        if len(depths) == 1 and max(depths) * len(seq_lens) == num_tokens:
            return self.uniform(seq_lens, num_tokens, max(depths))
        return self.varlen(seq_lens, num_tokens, query_start_loc)


@control("false-device-lengths", "device-query-lengths", device_query_lengths=True)
class FalseDeviceLengths(ChoosesOnTheHost):
    pass


@control("false-varlen-graphs", "varlen-graphs", varlen_graphs=True)
class FalseVarlenGraphs(ChoosesOnTheHost):
    pass


# Faults that show only in a graph


class Built(Lengths):
    """Builds on the host before each replay, as vLLM does. The graph only reads the result."""

    result: DecodeMetadata

    def plan(self, seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int) -> None:
        self.result = self.place(self.varlen(seq_lens, num_tokens, query_start_loc), len(seq_lens))

    def place(self, built: DecodeMetadata, requests: int) -> DecodeMetadata:
        return built

    def __call__(self) -> DecodeMetadata:
        return self.result


@control("result-moves", "graph-replay")
class ResultMoves(Built):
    def __init__(self, max_tokens: int, device: torch.device) -> None:
        super().__init__(max_tokens, device)
        self._all: list[Tensor] = []  # freed memory would make the fault a matter of luck

    def place(self, built: DecodeMetadata, requests: int) -> DecodeMetadata:
        self._all.append(built.context_lens.clone())
        return DecodeMetadata(self._all[-1])


@control("stride-moves", "replay-depths")
class StrideMoves(Built):
    """Its rows are as far apart as the deepest step so far, which an older graph does not know."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        super().__init__(max_tokens, device)
        self._rows = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self._stride = 0

    def place(self, built: DecodeMetadata, requests: int) -> DecodeMetadata:
        lengths = built.context_lens.view(requests, -1)
        self._stride = max(self._stride, lengths.shape[1])
        return DecodeMetadata(
            self._rows.as_strided(lengths.shape, (self._stride, 1)).copy_(lengths)
        )


@control("sizes-on-the-host", "graph-replay", "exception", token_padding=False, pad_length=1)
def sizes_on_the_host(seq_lens: Tensor, query_start_loc: Tensor) -> Tensor:
    """With no `output_size`, torch reads the device to size the result."""
    first = (seq_lens - query_start_loc[1:] + 1).repeat_interleave(query_start_loc.diff())
    return (first + torch.arange(len(first), device=first.device)).clamp(min=0)


@control("padding-cleared-by-host-count", "graph-replay", ragged=False)
class PaddingClearedByHostCount(Lengths):
    """Clears the tokens past the CPU's count. At capture there are none, and so never again."""

    def __call__(
        self, seq_lens: Tensor, query_start_loc_cpu: Tensor, num_tokens: int, next_n: int
    ) -> Tensor:
        contexts = self.uniform(seq_lens.clamp(min=next_n), num_tokens, next_n).context_lens
        contexts[int(query_start_loc_cpu[-1]) :] = 0
        return contexts


@control("builds-on-the-default-stream", "current-stream", devices="cuda")
def builds_on_the_default_stream(seq_lens: Tensor, next_n: int) -> Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return (seq_lens[:, None] + torch.arange(1 - next_n, 1, device="cuda")).clamp(min=0)


# Faults in what data parallelism adds, in the largest batches, and in the result's form


def in_torch(seq_lens: Tensor, next_n: int) -> Tensor:
    """[requests, next_n], and right for a uniform batch."""
    back = torch.arange(1 - next_n, 1, dtype=torch.int32, device=seq_lens.device)
    return (seq_lens[:, None] + back).clamp(min=0)


@control("no-lengths-for-added-tokens", "added-tokens", pad_length=1)
def no_lengths_for_added_tokens(seq_lens: Tensor, next_n: int, num_tokens: int) -> Tensor:
    return in_torch(seq_lens, next_n).flatten()[:num_tokens]


@control("blocks-of-256-assumed", "block-sizes")
def blocks_of_256_assumed(
    seq_lens: Tensor, next_n: int, block_table: Tensor | None, block_size: int
) -> DecodeMetadata:
    """Copies only the blocks that it takes a request to have."""
    if block_table is not None:
        first_token = 256 * torch.arange(block_table.shape[1], device=seq_lens.device)
        block_table = block_table.where(first_token < seq_lens[:, None], 0)
    return DecodeMetadata(in_torch(seq_lens, next_n), block_table)


@control("one-block-of-1024-requests", "many-requests")
def one_block_of_1024_requests(seq_lens: Tensor, next_n: int) -> Tensor:
    contexts = in_torch(seq_lens, next_n)
    contexts[1024:] = 0
    return contexts


@control("lengths-in-int64", "result-form")
def lengths_in_int64(seq_lens: Tensor, next_n: int) -> Tensor:
    return in_torch(seq_lens, next_n).long()


@control("lengths-of-a-wider-buffer", "result-form")
def lengths_of_a_wider_buffer(seq_lens: Tensor, next_n: int) -> Tensor:
    """Its buffer is as wide as the deepest step, and a shallower one gets the first columns."""
    return in_torch(seq_lens, next_n).repeat(1, 2)[:, :next_n]


@control("32-tokens-for-each-request", "prefills", prefills=True)
class ThirtyTwoTokensForEachRequest(_Varlen):
    """One warp for each request, and no loop."""

    def __call__(
        self, seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int
    ) -> DecodeMetadata:
        token = torch.arange(num_tokens, device=seq_lens.device)[:, None]
        place = (token - query_start_loc).where(token >= query_start_loc, num_tokens).amin(1)
        return DecodeMetadata(
            super().__call__(seq_lens, query_start_loc, num_tokens)[0] * (place < 32)
        )


MEMORY_FAULTS = memory_faults.controls_of(reference.Uniform, "seq_lens")
