"""vLLM's sparse attention: its Triton kernel, and FlashMLA on each layout of the cache."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.core.declaring import target

_FLASHMLA = "vllm.third_party.flashmla.flash_mla_interface"
_vllm_target = functools.partial(target, "attention", version=str(RELEASE))


@_vllm_target(
    name="vllm/attention-triton",
    path="xpu_mla_sparse.triton_bf16_mla_sparse_interface",
    features=["sink"] * RELEASE.is_after("0.34.0"),
)
def triton_kernel(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor | None
) -> Tensor:
    attend = locate("triton_bf16_mla_sparse_interface", "vllm.v1.attention.ops.xpu_mla_sparse")
    options = {} if sink is None else {"attn_sink": sink}
    out: Tensor = attend(q, kv[:, None], indices[:, None], scale, block_dpe=0, **options)[0]
    return out


_MAJOR = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None
_flashmla_target = functools.partial(
    _vllm_target,
    devices="cuda",
    unavailable=None if _MAJOR in (None, 9, 10) else "FlashMLA runs only on SM9x and SM10x",
)


def _prefill_takes(heads: int) -> bool:
    """Whether the operator's own argument checks let that many through."""
    if _MAJOR not in (9, 10):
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
    k=(128, 512, 640, 1024, 2048),  # it asserts whole pairs of 64-key tiles
    nan_past_lengths=False,  # documented
)
def flashmla_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
) -> Tensor:
    out: Tensor = locate("flash_mla_sparse_fwd", _FLASHMLA)(
        q, kv[:, None], indices[:, None], scale, attn_sink=sink, topk_length=lengths
    )[0]
    return out


@_flashmla_target(
    name="vllm/flashmla-decode",
    path="flashmla.flash_mla_with_kvcache, on the FP8 cache",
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
) -> Tensor:
    schedule, _ = locate("get_mla_metadata", _FLASHMLA)()  # empty, so that each call makes its own
    out: Tensor = locate("flash_mla_with_kvcache", _FLASHMLA)(
        q[:, None],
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
    )[0]
    return out[:, 0]
