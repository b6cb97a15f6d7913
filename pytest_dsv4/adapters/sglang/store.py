"""SGLang's writers of the window cache, the compressed cache and the indexer's keys.

nvcc compiles a CUDA kernel for each format and page size, so only those of its pools are taken.
"""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

_COMPRESS = f"{OPS}.dsv4.compress"
_ROCM_WINDOW = f"{OPS}.fused_qk_norm_rope_store"
_TRITON = "sglang.kernels.ops.kvcache.triton_store_cache"
_LAYOUTS = {"v4": "v4", "v4.1-split": "v41"}
_FUSED = ("norm_weight", "cos_sin")
_AS_GFX942 = "torch's conversion to FNUZ stood in for gfx942's"
# SGLang pads with slot 0. Only the window's writer gets a slice of a wider projection.
_UNSENT = ("store.no-slot", "store.strides")

_store = functools.partial(
    target, "store", version=str(RELEASE), serves="default", unavailable=SINCE_1_0_1
)
_cuda = functools.partial(_store, devices="cuda", any_page_stride=False)
_dense = functools.partial(_cuda, contiguous=True)


def _pages(cache: Tensor) -> Tensor:
    """As its pools hold them: a row for each page, with the page's padding."""
    return cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))


def _complex(cos_sin: Tensor) -> Tensor:
    return torch.complex(*cos_sin.chunk(2, 1))


# The window cache


@_cuda(
    name="sglang/store-window",
    path="fused_k_norm_rope_flashmla",
    requires=_FUSED,
    formats=("v4", "v4.1-split"),
    page_sizes=256,
)
def window(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    format: str,
    norm_weight: Tensor,
    epsilon: float,
    cos_sin: Tensor,
    positions: Tensor,
) -> None:
    insert = locate("fused_k_norm_rope_flashmla", f"{OPS}.dsv4.norm_rope")
    place = slots.int(), _pages(cache), cache.shape[1], _LAYOUTS[format]
    insert(values, norm_weight, epsilon, _complex(cos_sin), positions, *place)


_rocm_window = functools.partial(
    _store, requires=_FUSED, clobbers="values", hardened="store.no-slot"
)


@_rocm_window(
    name="sglang/store-window-rocm",
    path="fused_qk_norm_rope_swa_store",
    formats="v4",
    simulated="Triton did not compile it for an AMD GPU, and its angles were not cut to bf16",
)
def window_on_rocm(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    cos_sin: Tensor,
    positions: Tensor,
) -> None:
    insert = locate("fused_qk_norm_rope_swa_store", _ROCM_WINDOW)
    norms, angles = (None, norm_weight, epsilon, epsilon), (64, *cos_sin.chunk(2, 1), positions)
    q = values.new_zeros(values.shape)
    insert(q, values, *norms, *angles, _pages(cache), slots.int(), cache.shape[1])


@_rocm_window(
    name="sglang/store-window-gfx942",
    path="fused_qk_norm_rope_swa_store, as gfx942",
    formats="v4-fnuz",
    devices="cpu",
    simulated=f"{_AS_GFX942}, and its angles were not cut to bf16",
)
def window_on_gfx942(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    cos_sin: Tensor,
    positions: Tensor,
) -> None:
    with mock.patch(f"{_ROCM_WINDOW}._fp8_fnuz", True):
        window_on_rocm(values, slots, cache, norm_weight, epsilon, cos_sin, positions)


# V4's compressed entries and keys. A plan says which tokens end a group, and where.


class _Compressed:
    """As in decode. The compressor leaves its entries in fp32."""

    def __init__(self, norm_weight: Tensor, epsilon: float, cos_sin: Tensor, ratio: int) -> None:
        self.ratio = ratio
        self.options = {
            "norm_weight": norm_weight.float(),
            "norm_eps": epsilon,
            "freq_cis": _complex(cos_sin),
        }

    def planned(self, slots: Tensor, positions: Tensor) -> tuple[Any, Tensor]:
        plan = slots.new_zeros((len(slots), 4), dtype=torch.int32)
        plan[:, 0] = (positions + 1).where(slots >= 0, 1)
        made = locate("CompressorDecodePlan", _COMPRESS)(self.ratio, plan.view(torch.uint8))
        return made, slots.clamp(min=0)

    def __call__(self, values: Tensor, slots: Tensor, cache: Tensor, positions: Tensor) -> None:
        plan, locations = self.planned(slots, positions)
        place = {"out_loc": locations, "kvcache": _pages(cache), "page_size": cache.shape[1]}
        insert = locate("compress_norm_rope_store", _COMPRESS)
        insert(values.float().contiguous(), plan, **place, **self.options)


class _Prefilled(_Compressed):
    def planned(self, slots: Tensor, positions: Tensor) -> tuple[Any, Tensor]:
        """An entry names the token that has its slot, which is seldom the entry's own number."""
        plan = slots.new_zeros((len(slots), 4), dtype=torch.int32)
        plan[:, 0] = (positions + 1).where(slots >= 0, -1)
        plan[:, 1] = torch.arange(len(slots), device=slots.device).flip(0)
        made = locate("CompressorPrefillPlan", _COMPRESS)(self.ratio, plan.view(torch.uint8), None)
        return made, slots.clamp(min=0).flip(0)


_entries = functools.partial(
    _dense, requires=_FUSED, formats="v4", page_sizes=(64, 2), ratios=(4, 128)
)
_v4_keys = functools.partial(
    _dense,
    requires=(*_FUSED, "hadamard"),
    formats="indexer-fp8",
    page_sizes=64,
    ratios=4,
)


@_entries(name="sglang/store-compressed-decode", path="compress_norm_rope_store, in decode")
class CompressedInDecode(_Compressed):
    pass


@_entries(name="sglang/store-compressed-prefill", path="compress_norm_rope_store, in prefill")
class CompressedInPrefill(_Prefilled):
    pass


@_v4_keys(name="sglang/store-keys-decode", path="compress_norm_rope_store, on keys in decode")
class KeysInDecode(_Compressed):
    def plan(self, hadamard: bool) -> None:
        """It always rotates a key."""


@_v4_keys(name="sglang/store-keys-prefill", path="compress_norm_rope_store, on keys in prefill")
class KeysInPrefill(_Prefilled):
    def plan(self, hadamard: bool) -> None:
        """It always rotates a key."""


# V4.1's keys


@_dense(
    name="sglang/store-keys-fp4",
    path="index_k_norm_rope_pack_store",
    requires=_FUSED,
    formats="indexer-mxfp4",
    page_sizes=64,
    ratios=(1, 2),
    slot_zero=False,  # documented
)
def keys_fp4(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    cos_sin: Tensor,
    positions: Tensor,
    ratio: int,
) -> None:
    insert = locate("index_k_norm_rope_pack_store", f"{OPS}.dsv4.fp4_indexer_rope")
    angles = torch.view_as_real(_complex(cos_sin)).flatten(1)
    insert(values, norm_weight, epsilon, angles, positions, slots, _pages(cache), ratio=ratio)


_fp4_triton = functools.partial(
    _store, serves="fallback", formats="indexer-mxfp4", hardened=_UNSENT
)


@_fp4_triton(name="sglang/store-keys-fp4-triton", path="store_fp4_index_k_cache")
def keys_fp4_in_triton(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    insert = locate("store_fp4_index_k_cache", "sglang.kernels.ops.kvcache.dsv4_fp4_index_k_cache")
    insert(values, cache.flatten(1), slots, page_size=cache.shape[1], rne=True)


@_fp4_triton(name="sglang/store-keys-rope-triton", path="index_k_rope_pack", requires="cos_sin")
def keys_turned_in_triton(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor, positions: Tensor
) -> None:
    insert = locate("index_k_rope_pack", f"{OPS}.dsv4.fp4_indexer")
    insert(values, _complex(cos_sin[positions]), 64, cache=cache.flatten(1), loc=slots)


# Writers that fuse no norm

_unfused = functools.partial(_dense, serves="fallback", page_sizes=64, hardened=_UNSENT)


@_unfused(name="sglang/store-cuda", path="fused_store_cache", formats=("v4", "indexer-fp8"))
def in_cuda(values: Tensor, slots: Tensor, cache: Tensor, format: str) -> None:
    insert = locate("fused_store_cache", f"{OPS}.dsv4.attn")
    kind = "flashmla" if format == "v4" else "indexer"
    insert(values, _pages(cache), slots, page_size=cache.shape[1], type=kind)


@_unfused(
    name="sglang/store-cuda-fp4",
    path="fused_store_cache, into 288-byte records",
    formats="v4.1-fp4-split",
    page_sizes=128,
)
def in_cuda_fp4(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor | None, positions: Tensor
) -> None:
    insert = locate("fused_store_cache", f"{OPS}.dsv4.attn")
    angles = None if cos_sin is None else _complex(cos_sin[positions])
    options = {"type": "flashmla", "layout": "v41_fp4", "freqs_cis": angles}
    insert(values, _pages(cache), slots, page_size=cache.shape[1], **options)


@_store(
    name="sglang/store-triton",
    path="triton_fused_store_cache, which is fused_store_cache on ROCm",
    formats=("v4", "indexer-fp8"),
    hardened=_UNSENT,
    simulated="Triton did not compile it for an AMD GPU",
)
def in_triton(values: Tensor, slots: Tensor, cache: Tensor, format: str) -> None:
    insert = locate("triton_fused_store_cache", _TRITON)
    kind = "indexer" if format.startswith("indexer") else "flashmla"
    insert(values, _pages(cache), slots, page_size=cache.shape[1], type=kind)


@_store(
    name="sglang/store-triton-gfx942",
    path="triton_fused_store_cache, as gfx942",
    formats=("v4-fnuz", "indexer-fnuz"),
    hardened=_UNSENT,
    devices="cpu",
    simulated=_AS_GFX942,
)
def in_triton_on_gfx942(values: Tensor, slots: Tensor, cache: Tensor, format: str) -> None:
    fnuz = torch.float8_e4m3fnuz
    with mock.patch.multiple(_TRITON, _FP8_DTYPE=fnuz, _FP8_INFO=torch.finfo(fnuz)):
        in_triton(values, slots, cache, format)
