"""vLLM's kernels that take top-k's indices to slots: in decode, and with the window in prefill."""

from __future__ import annotations

import functools
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.slot_lists import dense_rows, held_at, slots_of
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.core.declaring import target

SWA = "vllm.v1.attention.backends.mla.sparse_swa"
ROCM = "vllm.models.deepseek_v4.amd.rocm"
ROCM_V41 = "vllm.models.deepseek_v41.amd.rocm"
_OPS = "vllm.models.deepseek_v4.common.ops.cache_utils"
_OPS_V41 = "vllm.models.deepseek_v41.common.ops.cache_utils"
_SPARSE_LOGITS = "vllm.model_executor.kernels.attention.dsa.sparse_mqa_logits"

_IS_RECENT = SINCE_0_35 is None
_DECODE_TOKENS = 7

Listed = tuple[Tensor, Tensor]

default_slots = functools.partial(
    target,
    "slots",
    version=str(RELEASE),
    serves="default",
    hardened="slots.holes",  # its top-k fills a row from the start
)
_ragged = functools.partial(default_slots, converted=True)


def from_any_platform(name: str, module: str) -> Any:
    """ROCm's modules import two that need an AMD GPU or a whole model. No slot comes of them."""
    needed = ("vllm.platforms.rocm", "vllm.models.deepseek_v4.amd.model")
    stands_in = ".amd." in module and module not in sys.modules and not torch.version.hip
    absent = [each for each in needed if stands_in and each not in sys.modules]
    sys.modules.update({each: mock.Mock(_ON_GFX942=False, _ON_GFX950=False) for each in absent})
    try:
        return locate(name, module)
    finally:
        for each in absent:
            del sys.modules[each]


@default_slots(name="vllm/global-topk", path="V4's compute_global_topk_indices_and_lens")
class GlobalTopk:
    module = _OPS

    def __call__(
        self, indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
    ) -> Listed:
        compute = locate("compute_global_topk_indices_and_lens", self.module)
        slots, counts = compute(indices, requests, block_table, page_size, live)
        return slots, counts


@default_slots(
    name="vllm/global-topk-v41",
    path="V4.1's compute_global_topk_indices_and_lens",
    unavailable=SINCE_0_35,
)
class GlobalTopkV41(GlobalTopk):
    module = _OPS_V41


@_ragged(name="vllm/ragged-topk", path="V4's compute_global_topk_ragged_indices_and_indptr")
class RaggedTopk:
    module = ROCM

    def __call__(
        self, indices: Tensor, requests: Tensor, block_table: Tensor, page_size: int, live: Tensor
    ) -> Listed:
        pack = from_any_platform("compute_global_topk_ragged_indices_and_indptr", self.module)
        packed, bounds, _ = pack(indices, requests, block_table, page_size, live)
        return dense_rows(packed, bounds, indices.shape[1])


@_ragged(
    name="vllm/ragged-topk-v41",
    path="V4.1's compute_global_topk_ragged_indices_and_indptr",
    unavailable=SINCE_0_35,
)
class RaggedTopkV41(RaggedTopk):
    module = ROCM_V41


@_ragged(
    name="vllm/ragged-topk-by-lengths",
    path="V4.1's compute_global_topk_ragged_indices_and_indptr, given row_lens",
    unavailable=SINCE_0_35,
)
def ragged_by_lengths(
    indices: Tensor,
    lengths: Tensor,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    live: Tensor,
) -> Listed:
    pack = from_any_platform("compute_global_topk_ragged_indices_and_indptr", ROCM_V41)
    packed, bounds, _ = pack(indices, requests, block_table, page_size, live, row_lens=lengths)
    return dense_rows(packed, bounds, indices.shape[1])


@default_slots(
    name="vllm/candidate-remap",
    path="_sparse_topk_remap_kernel, with a token's candidate blocks for its pages",
    page_sizes=(8, 16),
    unavailable=SINCE_0_35,
)
def candidate_remap(
    indices: Tensor, lengths: Tensor, requests: Tensor, block_table: Tensor, page_size: int
) -> Listed:
    """Its blocks count from the start of all keys, and its result from the start of the row's."""
    (tokens, k), width = indices.shape, block_table.shape[1] * page_size
    blocks, starts = block_table[requests] + requests[:, None], requests * page_size
    out = indices.new_zeros(tokens, k)
    views = [part for each in (indices, blocks, starts, out) for part in (each, each.stride(0))]
    remap = locate("_sparse_topk_remap_kernel", _SPARSE_LOGITS)
    remap[(tokens,)](*views, k, width, SBK=page_size, K_POW2=1 << (k - 1).bit_length())
    return out, lengths.clamp(max=k)


def _gather_lengths(seq_lens: Tensor, starts: Tensor, floors: Tensor | None, window: int) -> Tensor:
    """How many of each request's last positions are gathered from the window's cache."""
    if not (_IS_RECENT and len(seq_lens)):
        return torch.minimum(seq_lens, starts.diff() + window - 1)
    gathered = torch.zeros_like(seq_lens)
    floors = torch.zeros_like(seq_lens) if floors is None else floors
    measure = locate("_COMPUTE_PREFILL_METADATA_KERNEL", SWA)
    measure(gathered, seq_lens, starts, floors, len(seq_lens), 0, window)
    return gathered


_combining = functools.partial(
    default_slots,
    simulated="the rows of the gathered workspace were replaced by the slots that they copy",
    capturable=False,  # a prefill is in no graph
    token_padding=False,  # its caller cuts the batch at the last request's end
    requires="window",
)
_WITHOUT_STARTS = ("indices", "window", "window_table")


@_combining(name="vllm/combine", path="V4's combine_topk_swa_indices", features=_WITHOUT_STARTS)
class Combine:
    """Each request has its share of the workspace: its compressed entries, then its window."""

    module = _OPS
    ratio_of_a_window = 1
    takes_out = True

    def __call__(
        self,
        indices: Tensor | None,
        block_table: Tensor,
        window_table: Tensor | None,
        window_starts: Tensor | None,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        num_tokens: int,
        page_size: int,
        k: int,
        window: int,
        compress_ratio: int,
    ) -> Listed:
        count = int(query_start_loc_cpu.diff().count_nonzero())
        seq_lens, starts = seq_lens[:count], query_start_loc[: count + 1] + _DECODE_TOKENS
        gathered = _gather_lengths(seq_lens, starts, window_starts, window)
        entries = seq_lens // compress_ratio * bool(k)
        compressed, recent = (max(each.tolist(), default=0) for each in (entries, gathered))
        table = block_table if window_table is None else window_table
        workspace = torch.cat(
            (
                slots_of(block_table[:count], page_size, entries * 0, entries, compressed),
                slots_of(table[:count], page_size, seq_lens - gathered, seq_lens, recent),
            ),
            1,
        )
        out = (
            seq_lens.new_zeros(num_tokens, -(-(k + window) // 128) * 128),
            seq_lens.new_zeros(num_tokens),
        )
        combine = from_any_platform("combine_topk_swa_indices", self.module)
        rows, counts = combine(
            seq_lens.new_zeros(num_tokens, 512) if indices is None else indices,
            starts,
            seq_lens,
            gathered,
            window,
            compress_ratio if k else self.ratio_of_a_window,
            k,
            compressed + recent,
            compressed,
            **({"out": out} if self.takes_out and _IS_RECENT else {}),
        )
        return held_at(rows, workspace.flatten()), counts


@_combining(name="vllm/combine-v41", path="V4.1's combine_topk_swa_indices", unavailable=SINCE_0_35)
class CombineV41(Combine):
    module = _OPS_V41
    ratio_of_a_window = 0


@_combining(
    name="vllm/combine-rocm",
    path="V4's combine_topk_swa_indices for ROCm",
    features=_WITHOUT_STARTS,
)
class CombineRocm(Combine):
    module = ROCM
    takes_out = False
