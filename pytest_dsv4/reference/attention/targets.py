"""The attention kernel on each layout of the cache, as targets."""

from __future__ import annotations

import functools

import torch

from pytest_dsv4.core.targets import target
from pytest_dsv4.reference.attention import kernels

_reference = functools.partial(
    target, "attention", repeatable=True, independent_rows=True, same_bits_when_padded=True
)


@_reference(name="reference/attention", path="Triton online softmax, on a bf16 cache")
def dense(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    lengths: torch.Tensor | None,
    sink: torch.Tensor | None,
) -> torch.Tensor:
    return kernels.attend(q, kv, indices, scale, lengths, sink)


@_reference(name="reference/paged-attention", path="Triton online softmax, on the paged FP8 cache")
def paged(
    q: torch.Tensor,
    paged_kv: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    lengths: torch.Tensor | None,
    sink: torch.Tensor | None,
) -> torch.Tensor:
    return kernels.attend(q, paged_kv, indices, scale, lengths, sink)
