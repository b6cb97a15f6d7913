"""FlashInfer's sparse attention on SM120, through its public function, as vLLM calls it."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.flashinfer import RELEASE
from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.core.declaring import target

_FUNCTION = "trtllm_batch_decode_sparse_mla_dsv4"

SM120_LIMITS = {
    "heads": (8, 16, 32, 64, 128),  # it refuses any other count
    "contiguous": True,  # documented of the indices, wherever it picks its prefill kernel
}


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """Zeroed once, so each call finds what the last one left."""
    return torch.zeros(2**27, dtype=torch.uint8, device=device)


@target(
    "attention",
    name="flashinfer/sm120-decode",
    version=str(RELEASE),
    path=f"{_FUNCTION}, on its SM120 backend",
    serves="default",
    requires=("lengths", "extra_lengths"),
    **SM120_LIMITS,
    devices="cuda",
    unavailable=RELEASE.lacks("SM120 attention for any page size", "0.7.5") or only_on(12),
)
def sm120_decode(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor,
    sink: Tensor | None,
    extra_paged_kv: Tensor | None,
    extra_indices: Tensor | None,
    extra_lengths: Tensor | None,
    out: Tensor,
) -> None:
    locate(_FUNCTION, "flashinfer.decode")(
        query=q,
        swa_kv_cache=paged_kv,
        sparse_indices=indices[:, None],
        swa_topk_lens=lengths,
        compressed_kv_cache=extra_paged_kv,
        extra_sparse_indices=None if extra_indices is None else extra_indices[:, None],
        extra_sparse_topk_lens=extra_lengths,
        kv_layout="NHD",
        bmm1_scale=scale,
        sinks=sink,
        workspace_buffer=_workspace(q.device),
        out=out,
    )
