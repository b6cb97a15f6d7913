"""The code with which SGLang's V4 backends turn requests into a context length for each token."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

KERNELS = (f"{OPS}.dsv4.attn_metadata_kernels", f"{OPS}.dsv4_attn_metadata_kernels")
BACKEND = f"{LAYERS}.deepseek_v4_backend"
PAGE_SIZE = 256

_v4_target = functools.partial(target, "metadata", version=str(RELEASE), serves="default")
_uniform_target = functools.partial(_v4_target, token_padding=False)
# Its callers have lengths without the drafts, so a padding request is a live one of length 1.
_draft_target = functools.partial(_uniform_target, pad_length=None, short_lengths=False)

after_expansion = functools.partial(_v4_target, pad_length=None, short_lengths=False)
"""For code that `expanded` feeds. A negative length would be the expansion's fault."""


def expanded(
    seq_lens: Tensor, query_start_loc: Tensor, query_start_loc_cpu: Tensor, num_tokens: int
) -> tuple[Tensor, Tensor]:
    """Each token's context, and its request's row of the pool: the last request has row 0."""
    result = locate("ExpandPrefillCausally", *KERNELS).triton(
        req_pool_indices=_pool_rows(seq_lens),
        seq_lens=seq_lens,
        extend_seq_lens=query_start_loc.diff(),
        extend_start_loc=query_start_loc[:-1],
        seq_lens_cpu=None,
        extend_seq_lens_cpu=None,
        num_tokens=int(query_start_loc_cpu[-1]),
        padded_num_tokens=num_tokens,
    )
    return result.seq_lens_casual, result.req_pool_indices_repeated


def _pool_rows(seq_lens: Tensor) -> Tensor:
    """Backwards, so that a place in the batch does not pass for a row of the pool."""
    return torch.arange(len(seq_lens) - 1, -1, -1, device=seq_lens.device)


def pool_of(block_table: Tensor) -> Tensor:
    """Each request's pages, in its row of the pool."""
    return block_table.flip(0)


@_v4_target(
    name="sglang/expand-prefill",
    path="ExpandPrefillCausally.triton",
    pad_length=1,
    least_context=1,  # what it gives the tokens that pad a bucket
    prefills=True,
)
def expand_prefill(
    seq_lens: Tensor, query_start_loc: Tensor, query_start_loc_cpu: Tensor, num_tokens: int
) -> Tensor:
    return expanded(seq_lens, query_start_loc, query_start_loc_cpu, num_tokens)[0]


@_uniform_target(
    name="sglang/expand-uniform",
    path="DeepseekV4AttnBackend.expand_extend_with_same_length",
    pad_length=1,
    unavailable=SINCE_1_0_1,
)
class ExpandUniform:
    backend = ("DeepseekV4AttnBackend", BACKEND)

    def __call__(
        self, seq_lens: Tensor, next_n: int, block_table: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        state = SimpleNamespace(cuda_int32_kwargs={"device": seq_lens.device, "dtype": torch.int32})
        contexts, rows = locate(*self.backend).expand_extend_with_same_length(
            state,
            bs=len(seq_lens),
            qo_len=next_n,
            seq_lens=seq_lens,
            req_pool_indices=_pool_rows(seq_lens),
        )
        return contexts, None if block_table is None else pool_of(block_table)[rows]


@_draft_target(
    name="sglang/expand-uniform-rocm",
    path="DeepseekV4HipRadixBackend.expand_extend_with_same_length",
    unavailable=SINCE_1_0_1,
)
class ExpandUniformRocm(ExpandUniform):
    backend = ("DeepseekV4HipRadixBackend", f"{BACKEND}_hip_radix")


@_draft_target(name="sglang/dspark-block", path="BuildBlockSeqLensCausal.triton")
def dspark_block(seq_lens: Tensor, next_n: int) -> Tensor:
    build = locate(
        "BuildBlockSeqLensCausal", "sglang.kernels.ops.speculative.dspark.dspark_attn_metadata"
    )
    contexts: Tensor = build.triton(
        seq_lens=seq_lens - next_n, block_size=next_n, device=seq_lens.device
    )
    return contexts


@_draft_target(
    name="sglang/dspark-refresh",
    path="refresh_dspark_draft_block_metadata_inplace, whose table of one page is not judged",
    unavailable=SINCE_1_0_1,
)
class DsparkRefresh:
    def __init__(self, max_requests: int, max_tokens: int, device: torch.device) -> None:
        self._pool = torch.zeros(max_requests, PAGE_SIZE, dtype=torch.int32, device=device)
        self._slots = torch.zeros(2, max_tokens, dtype=torch.int64, device=device)
        self._captured = torch.zeros(3, max_tokens, dtype=torch.int32, device=device)

    def __call__(self, seq_lens: Tensor, next_n: int, num_tokens: int) -> Tensor:
        contexts, positions, pages = self._captured[:, :num_tokens].unbind()
        locate("refresh_dspark_draft_block_metadata_inplace", *KERNELS)(
            req_to_token=self._pool,
            req_pool_indices=_pool_rows(seq_lens),
            seq_lens=seq_lens - next_n,
            out_cache_loc=self._slots[0, :num_tokens],
            raw_out_loc=self._slots[1, :num_tokens],
            seq_lens_casual=contexts,
            positions_casual=positions,
            page_table=pages[:, None],
            block_size=next_n,
            page_size=PAGE_SIZE,
        )
        return contexts
