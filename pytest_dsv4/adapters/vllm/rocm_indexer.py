"""vLLM's indexer scores for ROCm. They are Triton and torch, so other devices can run them too."""

from __future__ import annotations

import functools
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import SINCE_0_35
from pytest_dsv4.adapters.vllm.indexer import DECODE_ONLY, indexer_target

_OPS = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"


def _by_request(q: Tensor, lengths: Tensor, block_table: Tensor, next_n: int) -> tuple[Tensor, ...]:
    return tuple(torch.unflatten(each, 0, (len(block_table), next_n)) for each in (q, lengths))


@indexer_target(
    name="vllm/rocm-paged-triton",
    path="rocm_fp8_paged_mqa_logits_triton",
    simulated="Triton did not compile it for an AMD GPU, and its workspace was a new tensor",
    page_sizes=(64, 128),  # it asserts whole tiles of 64
    hardened=DECODE_ONLY,
    unavailable=SINCE_0_35,
)
def paged_triton(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    score = locate("rocm_fp8_paged_mqa_logits_triton", _OPS)
    locate("_decode_logits_workspace", _OPS)
    q, lengths = _by_request(q, lengths, block_table, next_n)
    workspace = weights.new_full((len(weights), max_seq_len), torch.nan)
    with mock.patch(f"{_OPS}._decode_logits_workspace", return_value=workspace):
        scores: Tensor = score(
            q, paged_keys.unsqueeze(-2), weights, lengths, block_table, max_seq_len
        )
    return scores


_paged_torch_target = functools.partial(
    indexer_target,
    capturable=False,  # documented: it reads each length on the host
    masks_tail=True,
    hardened=DECODE_ONLY,
)


@_paged_torch_target(
    name="vllm/rocm-paged-torch", path="fp8_paged_mqa_logits_torch", serves="fallback"
)
def paged_torch(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    q, lengths = _by_request(q, lengths, block_table, next_n)
    scores: Tensor = locate("fp8_paged_mqa_logits_torch", _OPS)(
        q, paged_keys.unsqueeze(-2), weights, lengths, block_table, max_seq_len
    )
    return scores


@_paged_torch_target(
    name="vllm/rocm-paged-tiled",
    path="fp8_paged_mqa_logits_torch, on pages in tiles of 16 by 16, as V4.1 has them",
    simulated="the adapter tiled a dense copy of the pages",
    padded_pages=False,
    huge_caches=False,
    unavailable=SINCE_0_35,
)
def paged_tiled(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    elements, scales = paged_keys.flatten(1).tensor_split([paged_keys.shape[1] * 128], 1)
    tiles = torch.unflatten(elements, 1, (-1, 16, 8, 16)).transpose(2, 3).flatten(1)
    pages = torch.cat((tiles, scales), 1).view_as(paged_keys)
    q, lengths = _by_request(q, lengths, block_table, next_n)
    scores: Tensor = locate("fp8_paged_mqa_logits_torch", _OPS)(
        q, pages.unsqueeze(-2), weights, lengths, block_table, max_seq_len, shuffled=True
    )
    return scores


@indexer_target(
    name="vllm/rocm-flat-torch",
    path="fp8_mqa_logits_torch, with each row then moved to column 0",
    bfloat16="dots",
    converted=True,  # its top-k takes the rows' starts
)
def flat_torch(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    key_scales: Tensor,
    row_starts: Tensor,
) -> Tensor:
    scores: Tensor = locate("fp8_mqa_logits_torch", _OPS)(
        q, (keys, key_scales[:, None]), weights, row_starts, row_starts + lengths
    )
    columns = row_starts[:, None] + torch.arange(max_seq_len, device=q.device)
    return scores.gather(1, columns.clamp(max=len(keys) - 1))
