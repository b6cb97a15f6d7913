"""The per-token context lengths of SGLang's DSA backend, which serves V3.2 and GLM."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.fake_cuda import as_if_on_gpu
from pytest_dsv4.adapters.lookup import accepts, locate
from pytest_dsv4.adapters.sglang import OPS, RELEASE
from pytest_dsv4.core.declaring import target

_FUSED = (f"{OPS}.dsa.metadata", f"{OPS}.dsa_metadata")
_dsa_target = functools.partial(
    target,
    "metadata",
    version=str(RELEASE),
    serves="other-model",
    pad_length=1,
    token_padding=False,
)


@_dsa_target(name="sglang/seqlens-expand", path="seqlens_expand_triton")
def seqlens_expand(
    seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int, max_query_len: int
) -> Tensor:
    expand = locate("seqlens_expand_triton", f"{OPS}.pad")
    queries = as_if_on_gpu(query_start_loc.diff())
    lengths: Tensor = expand(queries, as_if_on_gpu(seq_lens), num_tokens, max_query_len)
    return lengths


class _Fused:
    """The buffers of SGLang's fused kernels. Their page tables are left out."""

    def __init__(self, max_requests: int, max_tokens: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return as_if_on_gpu(torch.zeros(shape, dtype=torch.int32, device=device))

        self.contexts = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self.buffers = {
            "req_pool_indices": zeros(max_requests),
            "req_to_token": zeros(1, 1),
            "cache_seqlens": zeros(max_requests),
            "cu_seqlens_k": zeros(max_requests + 1),
            "page_table_1": zeros(max_tokens, 1),
            "seqlens_expanded": as_if_on_gpu(self.contexts),
            "dsa_cache_seqlens": zeros(max_tokens),
            "dsa_cu_seqlens_k": zeros(max_tokens + 1),
        }

    def call(self, name: str, seq_lens: Tensor, **arguments: object) -> None:
        function = locate(name, *_FUSED)
        page_size = (
            "physical_page_size" if accepts(function, "physical_page_size") else "real_page_size"
        )
        function(
            seq_lens=as_if_on_gpu(seq_lens),
            real_page_table=None,
            bs=len(seq_lens),
            max_seqlen_k=1,
            dsa_index_topk=512,
            **{page_size: 1},
            **self.buffers,
            **arguments,
        )


@_dsa_target(name="sglang/draft-extend", path="fused_dsa_draft_extend_metadata")
class DraftExtend(_Fused):
    def __call__(
        self, seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int, next_n: int
    ) -> Tensor:
        self.call(
            "fused_dsa_draft_extend_metadata",
            seq_lens,
            extend_seq_lens=as_if_on_gpu(query_start_loc.diff()),
            total_len=num_tokens,
            max_extend_len=next_n,
            max_total_len=len(self.contexts),
        )
        return self.contexts[:num_tokens]


# It takes lengths without the drafts, so to it a padding request is a live one of length 1.
@_dsa_target(
    name="sglang/target-verify",
    path="fused_dsa_target_verify_metadata",
    pad_length=None,
    short_lengths=False,
)
class TargetVerify(_Fused):
    def __call__(self, seq_lens: Tensor, num_tokens: int, next_n: int) -> Tensor:
        self.call("fused_dsa_target_verify_metadata", seq_lens - next_n, next_n=next_n)
        return self.contexts[:num_tokens]
