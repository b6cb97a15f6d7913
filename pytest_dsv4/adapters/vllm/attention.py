"""vLLM's sparse attention: FlashMLA on each layout of the cache, Hopper's own kernel, and XPU's."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import MAJOR, only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.core.declaring import target

_FLASHMLA = "vllm.third_party.flashmla.flash_mla_interface"
_SPARSE_MLA = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla"

default_attention = functools.partial(
    target,
    "attention",
    version=str(RELEASE),
    serves="default",
    # vLLM gives a padding token length 0, and a padding head zeros.
    hardened=("attention.negative-lengths", "attention.nan-heads"),
)


@target(
    "attention",
    name="vllm/attention-triton",
    version=str(RELEASE),
    path="xpu_mla_sparse.triton_bf16_mla_sparse_interface",
    serves="other-model",
    # An XPU's memory holds no cache of 4 GiB for each layer, and V4 gathers at most 1.1 GiB.
    hardened=("attention.huge-offsets", "attention.nan-heads"),
    features=["sink"] * RELEASE.is_after("0.34.0"),
)
def triton_kernel(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor | None
) -> Tensor:
    attend = locate("triton_bf16_mla_sparse_interface", "vllm.v1.attention.ops.xpu_mla_sparse")
    options = {} if sink is None else {"attn_sink": sink}
    out: Tensor = attend(q, kv[:, None], indices[:, None], scale, block_dpe=0, **options)[0]
    return out


_flashmla_target = functools.partial(
    default_attention,
    devices="cuda",
    strided_out=False,  # documented
    unavailable=only_on(9, 10),
)


def _prefill_takes(heads: int) -> bool:
    """Whether the operator's own argument checks let that many through."""
    if MAJOR not in (9, 10):
        return False
    q, kv = (torch.zeros(1, n, 512, dtype=torch.bfloat16, device="cuda") for n in (heads, 1))
    indices = torch.zeros(1, 1, 128, dtype=torch.int32, device="cuda")
    try:
        locate("flash_mla_sparse_fwd", _FLASHMLA)(q, kv, indices, 1.0)
    except Exception:  # if it is broken, its clauses will say how
        return False
    torch.cuda.synchronize()
    return True


@_flashmla_target(
    name="vllm/flashmla-prefill",
    path="flashmla.flash_mla_sparse_fwd",
    heads=(*filter(_prefill_takes, (8, 16, 32)), 64, 128),
    # It asserts whole pairs of 64-key tiles.
    k=(128, 512, 640, 1024, 2048, 1152, 4096, 8192, 8320),
    nan_past_lengths=False,  # documented
)
def flashmla_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    out: Tensor,
) -> None:
    locate("flash_mla_sparse_fwd", _FLASHMLA)(
        q, kv[:, None], indices[:, None], scale, attn_sink=sink, topk_length=lengths, out=out
    )


@_flashmla_target(
    name="vllm/flashmla-decode",
    path="flashmla.flash_mla_with_kvcache, on the FP8 caches and an earlier layer's schedule",
    heads=(64, 128),
    page_alignment=576,  # as vLLM allocates them
    empty_batches=False,  # it checks that the batch size is positive
)
def flashmla_decode(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    extra_paged_kv: Tensor | None,
    extra_indices: Tensor | None,
    extra_lengths: Tensor | None,
    out: Tensor,
) -> None:
    # The first layer of a step fills the schedule, and the one that is judged reuses it.
    schedule, _ = locate("get_mla_metadata", _FLASHMLA)()
    for queries, result in ((torch.zeros_like(q), torch.empty_like(out)), (q, out)):
        locate("flash_mla_with_kvcache", _FLASHMLA)(
            queries[:, None],
            paged_kv,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=q.shape[2],
            tile_scheduler_metadata=schedule,
            softmax_scale=scale,
            is_fp8_kvcache=True,
            indices=indices[:, None],
            attn_sink=sink,
            topk_length=lengths,
            extra_k_cache=extra_paged_kv,
            extra_indices_in_kvcache=None if extra_indices is None else extra_indices[:, None],
            extra_topk_length=extra_lengths,
            out=result[:, None],
        )


@default_attention(
    name="vllm/hopper-decode",
    path="specialized_decode.ampere.sparse_mla, on V4's records",
    devices="cuda",
    requires=("lengths", "sink", "extra_lengths"),
    unavailable=RELEASE.lacks("attention kernel of its own for SM90", "0.34.0") or only_on(9),
)
def hopper_decode(
    q: Tensor,
    paged_kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor,
    sink: Tensor,
    extra_paged_kv: Tensor | None,
    extra_indices: Tensor | None,
    extra_lengths: Tensor | None,
    out: Tensor,
) -> None:
    locate("sparse_mla", _SPARSE_MLA)(
        q,
        swa_cache=paged_kv[:, :, 0],
        swa_indices=indices,
        swa_lens=lengths,
        compressed_cache=None if extra_paged_kv is None else extra_paged_kv[:, :, 0],
        compressed_indices=extra_indices,
        compressed_lens=extra_lengths,
        sink=sink,
        scale=scale,
        positions=None,
        cos_sin_cache=None,
        out=out,
        v4_records=True,
    )
