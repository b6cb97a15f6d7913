"""Faults in what the host assumes about a batch's shape."""

from __future__ import annotations

import torch

from pytest_dsv4.controls.metadata.build import control
from pytest_dsv4.core.records import DecodeMetadata
from pytest_dsv4.reference.metadata import kernels


class Lengths:
    """The reference's flattened kernels, with no block table, for host code to choose between."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.buffers = kernels.Flattened(max_tokens, 1, 0, device)

    def uniform(self, seq_lens: torch.Tensor, num_tokens: int, depth: int) -> DecodeMetadata:
        return self.buffers.launch(kernels.uniform_kernel, seq_lens, num_tokens, None, depth)

    def varlen(
        self, seq_lens: torch.Tensor, num_tokens: int, starts: torch.Tensor
    ) -> DecodeMetadata:
        rest = (starts, len(seq_lens))
        return self.buffers.launch(kernels.varlen_kernel, seq_lens, num_tokens, None, *rest)


@control("ragged-as-uniform", "ragged-batches", ragged=True)
class RaggedAsUniform(kernels.Uniform):
    pass


@control("always-next-n-deep", "shallow-steps")
class AlwaysNextNDeep(Lengths):
    def __call__(
        self, seq_lens: torch.Tensor, num_tokens: int, next_n: int, max_query_len: int
    ) -> DecodeMetadata:
        return self.uniform(seq_lens, num_tokens, next_n)


class _Varlen(Lengths):
    def __call__(
        self, seq_lens: torch.Tensor, query_start_loc: torch.Tensor, num_tokens: int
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
    def __call__(self, seq_lens: torch.Tensor, num_tokens: int) -> DecodeMetadata:
        return self.uniform(seq_lens, num_tokens, num_tokens // len(seq_lens))


@control("idle-returns-early", "only-padding")
class IdleReturnsEarly(Lengths):
    def __call__(
        self,
        seq_lens: torch.Tensor,
        query_start_loc: torch.Tensor,
        query_start_loc_cpu: torch.Tensor,
        num_tokens: int,
    ) -> DecodeMetadata:
        if not query_start_loc_cpu[-1]:
            return DecodeMetadata(self.buffers.contexts[:num_tokens])
        return self.varlen(seq_lens, num_tokens, query_start_loc)


class ChoosesOnTheHost(Lengths):
    """Takes the uniform kernel if the CPU's copy looks uniform. Right, until it claims more."""

    def __call__(
        self,
        seq_lens: torch.Tensor,
        query_start_loc: torch.Tensor,
        query_start_loc_cpu: torch.Tensor,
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
