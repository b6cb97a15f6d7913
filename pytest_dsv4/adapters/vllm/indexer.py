"""vLLM's indexer scores on NVIDIA GPUs: DeepGEMM's kernels, and V4.1's own in CuTe DSL."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import MAJOR, only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.core.declaring import target

_DEEP_GEMM = "vllm.utils.deep_gemm"
_CUTE = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.mqa_logits"
_CANDIDATES = "vllm.models.deepseek_v41.nvidia.ops.candidate_paged_logits"
_SPARSE = "vllm.model_executor.kernels.attention.dsa.sparse_mqa_logits"
_BLOCKS, _BLOCK = 2048, 8
"""V4.1's candidates. A row of no more blocks lists them all in order, so its scores are dense."""
_VARLEN = MAJOR == 10


indexer_target = functools.partial(
    target,
    "indexer",
    version=str(RELEASE),
    serves="default",
    hardened="indexer.plain-scales",  # vLLM's writers round each scale up to a power of two
)
DECODE_ONLY = ("indexer.plain-scales", "indexer.prefill")

_deep_gemm_target = functools.partial(
    indexer_target,
    devices="cuda",
    formats=("indexer-fp8-ue8m0", "indexer-mxfp4") if MAJOR == 10 else "indexer-fp8",
    unavailable=SINCE_0_35 or only_on(9, 10, 12),
)


def _as_deep_gemm_takes_them(
    q: Tensor, q_scales: Tensor | None, weights: Tensor
) -> tuple[tuple[Tensor, Tensor | None], Tensor]:
    if q_scales is not None:
        q, q_scales = q.view(torch.int8), q_scales.view(torch.int32).view(q.shape[:-1])
    adapt = locate("mqa_logits_mx_inputs", _DEEP_GEMM)
    q_scales, weights = adapt(q, q_scales, weights, torch.float32)
    return (q, q_scales), weights


@_deep_gemm_target(
    name="vllm/deepgemm-paged",
    path="deep_gemm.fp8_fp4_paged_mqa_logits, on the plan of get_paged_mqa_logits_metadata",
    # What its builder passes natively, and the pages that the kernels assert.
    next_n={10: (1,), 12: (1, 2)}.get(MAJOR or 9, (1, 2, 4)),
    page_sizes={10: (64, 32, 128), 12: (64,)}.get(MAJOR or 9, (64, 32)),
    hardened=DECODE_ONLY,
)
class DeepGemmPaged:
    def __init__(self, next_n: int, device: torch.device) -> None:
        self._next_n = next_n
        self._sms = locate("get_num_sms", _DEEP_GEMM)()
        self._schedule = torch.empty(self._sms + 1, 2, dtype=torch.int32, device=device)
        self._requests: Tensor | None = None

    def plan(self, lengths: Tensor, paged_keys: Tensor) -> None:
        if _VARLEN and self._requests is None:
            self._requests = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)
        planned = locate("get_paged_mqa_logits_metadata", _DEEP_GEMM)(
            lengths.view(-1, self._next_n), paged_keys.shape[1], self._sms, indices=self._requests
        )
        self._schedule = self._schedule[: len(planned)].copy_(planned)

    def __call__(
        self,
        q: Tensor,
        q_scales: Tensor | None,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        paged_keys: Tensor,
        block_table: Tensor,
    ) -> Tensor:
        grouped = torch.unflatten(q, 0, (len(block_table), self._next_n))
        queries, weights = _as_deep_gemm_takes_them(grouped, q_scales, weights)
        scores: Tensor = locate("fp8_fp4_paged_mqa_logits", _DEEP_GEMM)(
            queries,
            paged_keys.unsqueeze(-2),
            weights,
            lengths.view(-1, self._next_n),
            block_table,
            self._schedule,
            max_model_len=max_seq_len,
            indices=self._requests,
        )
        return scores


@_deep_gemm_target(name="vllm/deepgemm-flat", path="deep_gemm.fp8_fp4_mqa_logits")
def deep_gemm_flat(
    q: Tensor,
    q_scales: Tensor | None,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    key_scales: Tensor,
    row_starts: Tensor,
) -> Tensor:
    queries, weights = _as_deep_gemm_takes_them(q, q_scales, weights)
    if key_scales.dtype == torch.uint8:
        key_scales = key_scales.view(torch.int32).squeeze(-1)
    held = (keys if q_scales is None else keys.view(torch.int8), key_scales)
    scores: Tensor = locate("fp8_fp4_mqa_logits", _DEEP_GEMM)(
        queries, held, weights, row_starts, row_starts + lengths, max_seq_len
    )
    return scores


def _every_block(lengths: Tensor) -> Tensor:
    blocks = torch.arange(_BLOCKS, dtype=torch.int32, device=lengths.device)
    return blocks.where(blocks * _BLOCK < lengths[:, None], -1)


_v41_target = functools.partial(indexer_target, devices="cuda", heads=32)
_candidates_target = functools.partial(
    _v41_target,
    max_length=_BLOCKS * _BLOCK,
    page_sizes=(64, 32),
    simulated="every block of each row was a candidate",
    unavailable=SINCE_0_35 or only_on(9),
)


@_candidates_target(
    name="vllm/hopper-candidates",
    path="specialized_decode.ampere.mqa_logits.candidate_mqa_logits, on FP8 pages",
    serves="fallback",
    hardened=DECODE_ONLY,
)
def hopper_candidates(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    scores: Tensor = locate("candidate_mqa_logits", _CUTE)(
        q, None, paged_keys, weights, lengths, block_table, next_n, _every_block(lengths), _BLOCK
    )[0]
    return scores


@_candidates_target(
    name="vllm/candidate-logits",
    path="candidate_blocks_to_sparse_indices, prepare_candidate_pages and candidate_paged_logits",
)
def candidate_logits(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    blocks, ends = locate("candidate_blocks_to_sparse_indices", _SPARSE)(
        _every_block(lengths), torch.zeros_like(lengths), lengths, _BLOCK, _BLOCK
    )
    requests = torch.arange(len(q), dtype=torch.int32, device=q.device) // next_n
    pages, scores = torch.zeros_like(blocks), weights.new_empty(len(q), _BLOCKS * _BLOCK)
    size = paged_keys.shape[1]
    locate("prepare_candidate_pages", _CANDIDATES)(
        block_table, blocks, ends, requests, pages, page_size=size, sparse_block_size=_BLOCK
    )
    locate("candidate_paged_logits", _CANDIDATES)(
        q, paged_keys, weights, blocks, pages, ends, scores, sparse_block_size=_BLOCK
    )
    return scores


_ampere_target = functools.partial(
    _v41_target, requires="q_scales", serves="fallback", unavailable=SINCE_0_35 or only_on(8, 9)
)


@_ampere_target(
    name="vllm/ampere-paged",
    path="specialized_decode.ampere.mqa_logits.paged_mqa_logits, with a request's rows grouped",
    hardened=DECODE_ONLY,
)
def ampere_paged(
    q: Tensor,
    q_scales: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    table = block_table if next_n == 1 else block_table.repeat_interleave(next_n, 0)
    scores: Tensor = locate("paged_mqa_logits", _CUTE)(
        q, q_scales, paged_keys, weights, lengths, table, 1, max_seq_len, group=next_n
    )
    return scores


@_ampere_target(name="vllm/ampere-flat", path="specialized_decode.ampere.mqa_logits.mqa_logits")
def ampere_flat(
    q: Tensor,
    q_scales: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    key_scales: Tensor,
    row_starts: Tensor,
) -> Tensor:
    scores: Tensor = locate("mqa_logits", _CUTE)(
        q, q_scales, keys, key_scales, weights, row_starts, row_starts + lengths, max_seq_len
    )
    return scores
