"""Faults that show only in a graph."""

from __future__ import annotations

import torch

from pytest_dsv4.controls.metadata.build import control
from pytest_dsv4.controls.metadata.shapes import Lengths
from pytest_dsv4.core.records import DecodeMetadata


class Built(Lengths):
    """Builds on the host before each replay, as vLLM does. The graph only reads the result."""

    result: DecodeMetadata

    def plan(self, seq_lens: torch.Tensor, query_start_loc: torch.Tensor, num_tokens: int) -> None:
        self.result = self.place(self.varlen(seq_lens, num_tokens, query_start_loc), len(seq_lens))

    def place(self, built: DecodeMetadata, requests: int) -> DecodeMetadata:
        return built

    def __call__(self) -> DecodeMetadata:
        return self.result


@control("result-moves", "graph-replay")
class ResultMoves(Built):
    def __init__(self, max_tokens: int, device: torch.device) -> None:
        super().__init__(max_tokens, device)
        self._all: list[torch.Tensor] = []  # freed memory would make the fault a matter of luck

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
def sizes_on_the_host(seq_lens: torch.Tensor, query_start_loc: torch.Tensor) -> torch.Tensor:
    """With no `output_size`, torch reads the device to size the result."""
    first = (seq_lens - query_start_loc[1:] + 1).repeat_interleave(query_start_loc.diff())
    return (first + torch.arange(len(first), device=first.device)).clamp(min=0)


@control("padding-cleared-by-host-count", "graph-replay", ragged=False)
class PaddingClearedByHostCount(Lengths):
    """Clears the tokens past the CPU's count. At capture there are none, and so never again."""

    def __call__(
        self,
        seq_lens: torch.Tensor,
        query_start_loc_cpu: torch.Tensor,
        num_tokens: int,
        next_n: int,
    ) -> torch.Tensor:
        contexts = self.uniform(seq_lens.clamp(min=next_n), num_tokens, next_n).context_lens
        contexts[int(query_start_loc_cpu[-1]) :] = 0
        return contexts
