"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.metadata.controls import Built, ChoosesOnTheHost, in_torch, variant
from pytest_dsv4.core.records import DecodeMetadata


@variant("built-on-the-host", device_query_lengths=True, varlen_graphs=True)
class BuiltOnTheHost(Built):
    pass


@variant("chooses-on-the-host")
class Chooses(ChoosesOnTheHost):
    """Legal, since it claims neither device query lengths nor variable-length graphs."""


@variant("one-line", converted=True)
def one_line(seq_lens: Tensor, next_n: int) -> Tensor:
    return (seq_lens[:, None] + torch.arange(1 - next_n, 1, device=seq_lens.device)).clamp(min=0)


@variant(
    "pads-with-one",
    pad_length=1,
    least_context=1,
    device_query_lengths=True,
    varlen_graphs=True,
    prefills=True,
    converted=True,
)
def pads_with_one(
    seq_lens: Tensor,
    query_start_loc: Tensor,
    num_tokens: int,
    compress_ratio: int,
    block_table: Tensor | None,
    block_size: int,
) -> DecodeMetadata:
    """In torch, in int64, never 0, and with -1 for every block that a token cannot reach."""
    token = torch.arange(num_tokens, device=seq_lens.device)
    ends = query_start_loc[1:]
    request = (ends <= token[:, None]).sum(1)
    live = request < len(seq_lens)
    request = request * live
    lengths = seq_lens[request] * live
    contexts = ((lengths - ends[request] + token + 1) * live // compress_ratio).clamp(min=1)
    if block_table is None:
        return DecodeMetadata(contexts)
    first_token = block_size * torch.arange(block_table.shape[1], device=seq_lens.device)
    return DecodeMetadata(contexts, block_table[request].where(first_token < lengths[:, None], -1))


@variant("uniform-then-zeros", pad_length=1)
def uniform_then_zeros(seq_lens: Tensor, next_n: int, num_tokens: int) -> Tensor:
    contexts = in_torch(seq_lens, next_n).flatten()
    return torch.nn.functional.pad(contexts, (0, num_tokens - len(contexts)))
