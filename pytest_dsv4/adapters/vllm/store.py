"""vLLM's writers of the window cache, the compressed cache and the indexer's keys."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.adapters.hardware import MAJOR
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.adapters.vllm.library import operator
from pytest_dsv4.core.declaring import target

_V4_UTILS = "vllm.models.deepseek_v4.common.ops.cache_utils"
_V41_UTILS = "vllm.models.deepseek_v41.common.ops.cache_utils"
_COMPRESSED = "vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache"
_KEYS = "vllm.models.deepseek_v41.common.ops.indexer_k_store"
_WINDOW = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
_HEADS, _PADDED_HEADS = 16, 64
_HAS_FP4 = MAJOR is not None and MAJOR >= 10

_store = functools.partial(
    target,
    "store",
    version=str(RELEASE),
    serves="default",
    # vLLM gives a padding token slot -1, and its norms leave dense rows.
    hardened=("store.dummy-slot", "store.strides"),
    spare_rows=True,  # data parallelism pads the rows, and not the slots
)


# The window cache

_window = functools.partial(_store, devices="cuda", requires="cos_sin", contiguous=True)


@_window(name="vllm/store-window", path=f"{_WINDOW}, as V4 calls it", formats="v4")
def window(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor, positions: Tensor
) -> None:
    q, pages = values.new_zeros(len(values), _HEADS, 512), cache.view(len(cache), -1)
    insert = operator(_WINDOW)
    insert(q, values, pages, slots, positions, cos_sin, _PADDED_HEADS, 1e-6, cache.shape[1])


@_window(
    name="vllm/store-window-v41",
    path=f"{_WINDOW}, as V4.1 calls it",
    formats=("v4", "v4.1-whole"),
    unavailable=SINCE_0_35,
)
def window_v41(
    values: Tensor, slots: Tensor, cache: Tensor, format: str, cos_sin: Tensor, positions: Tensor
) -> None:
    q, pages = values.new_zeros(len(values), _HEADS, 512), cache.view(len(cache), -1)
    tensors, sizes = (q, values, pages, slots, positions, cos_sin), (_PADDED_HEADS, 1e-20)
    norms_q, turns_q, is_q_interleaved = False, True, False
    insert = operator(_WINDOW)
    insert(*tensors, *sizes, cache.shape[1], norms_q, format != "v4", turns_q, is_q_interleaved)


@_window(
    name="vllm/store-window-alone",
    path="fused_deepseek_v4_kv_rope_insert",
    formats=("v4", "v4.1-whole"),
    unavailable=SINCE_0_35,
)
def window_alone(
    values: Tensor, slots: Tensor, cache: Tensor, format: str, cos_sin: Tensor, positions: Tensor
) -> None:
    insert = operator("fused_deepseek_v4_kv_rope_insert")
    insert(values, cache, slots, positions, cos_sin, cache.shape[1], None, format != "v4")


_triton = functools.partial(_store, serves="other-model")


@_triton(name="vllm/store-triton", path="V4's quantize_and_insert_k_cache", formats="v4")
def in_triton(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    insert = locate("quantize_and_insert_k_cache", _V4_UTILS)
    insert(values, cache.view(len(cache), -1), slots, block_size=cache.shape[1])


@_triton(
    name="vllm/store-triton-v41",
    path="V4.1's quantize_and_insert_k_cache",
    formats="v4.1-whole",
    unavailable=SINCE_0_35,
)
def in_triton_v41(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    insert = locate("quantize_and_insert_k_cache", _V41_UTILS)
    insert(values, cache.view(len(cache), -1), slots, cache.shape[1], bytes_per_token=528)


@_triton(
    name="vllm/store-triton-fnuz",
    path="V4's quantize_and_insert_k_cache, as gfx942",
    formats="v4-fnuz",
    devices="cpu",
    simulated="torch's conversion to FNUZ stood in for gfx942's",
)
def in_triton_as_gfx942(values: Tensor, slots: Tensor, cache: Tensor) -> None:
    insert = locate("quantize_and_insert_k_cache", _V4_UTILS)
    with mock.patch.object(locate("current_platform", _V4_UTILS), "is_fp8_fnuz", return_value=True):
        insert(values, cache.view(len(cache), -1), slots, cache.shape[1], use_fnuz=True)


# V4.1's compressed entries and keys


@triton.jit  # type: ignore[untyped-decorator]
def _e2m1(values: tl.tensor) -> tl.tensor:
    size = tl.abs(values)
    steps = tl.where(size < 2, size * 2, tl.where(size < 4, size + 2, size / 2 + 4))
    codes = (tl.minimum(steps, 7) + 8388608.0).to(tl.int32) - 8388608  # ties go to even
    return codes | (values.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit  # type: ignore[untyped-decorator]
def _e2m1_pairs(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (_e2m1(low) | _e2m1(high) << 4).to(tl.uint8)


def _allow_fp4(function: Any, cache: Tensor) -> None:
    """vLLM converts with an instruction that came with SM100, and can run nowhere else.

    The stand-in stays, since an emulated graph launches the kernel after the call has returned.
    """
    if not (_HAS_FP4 and cache.is_cuda):
        function.__globals__["_fp32x2_to_fp4x2"] = _e2m1_pairs


_v41 = functools.partial(_store, ratios=(1, 2), unavailable=SINCE_0_35)
_compressed = functools.partial(_v41, requires="cos_sin", contiguous=True)
_keys = functools.partial(_v41, requires=("norm_weight", "cos_sin"))
_FP4 = None if _HAS_FP4 else "arithmetic stood in for SM100's conversion to e2m1"


@_compressed(name="vllm/store-compressed", path="rope_quant_insert", formats=("v4", "v4.1-whole"))
def compressed(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor, positions: Tensor, ratio: int
) -> None:
    locate("rope_quant_insert", _COMPRESSED)(values, positions, cos_sin, cache, slots, ratio)


@_compressed(
    name="vllm/store-compressed-fp4",
    path="rope_quant_insert, into 288-byte records",
    formats="v4.1-fp4-whole",
    serves="fallback",
    simulated=_FP4,
)
def compressed_fp4(
    values: Tensor, slots: Tensor, cache: Tensor, cos_sin: Tensor, positions: Tensor, ratio: int
) -> None:
    insert = locate("rope_quant_insert", _COMPRESSED)
    _allow_fp4(insert, cache)
    insert(values, positions, cos_sin, cache, slots, ratio)


@_keys(
    name="vllm/store-keys",
    path="indexer_k_norm_rope_store",
    formats=("indexer-fp8", "indexer-fp8-ue8m0"),
)
def keys(
    values: Tensor,
    slots: Tensor,
    cache: Tensor,
    format: str,
    norm_weight: Tensor,
    epsilon: float,
    cos_sin: Tensor,
    positions: Tensor,
    ratio: int,
) -> None:
    insert = locate("indexer_k_norm_rope_store", _KEYS)
    with mock.patch(f"{_KEYS}.mqa_logits_use_mx_scales", return_value=format.endswith("ue8m0")):
        insert(values, positions, cos_sin, norm_weight, epsilon, cache, slots, ratio, False)


@_keys(
    name="vllm/store-keys-fp4",
    path="indexer_k_norm_rope_store, into MXFP4",
    formats="indexer-mxfp4",
    simulated=_FP4,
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
    insert = locate("indexer_k_norm_rope_store", _KEYS)
    _allow_fp4(insert, cache)
    insert(values, positions, cos_sin, norm_weight, epsilon, cache, slots, ratio, True)


@_store(
    name="vllm/store-keys-cuda",
    path="indexer_k_quant_and_cache",
    serves="other-model",  # both models tell their indexer to skip it
    devices="cuda",
    formats=("indexer-fp8", "indexer-fp8-ue8m0"),
    spare_rows=False,
    unavailable=SINCE_0_35,
)
def keys_in_cuda(values: Tensor, slots: Tensor, cache: Tensor, format: str) -> None:
    insert = operator("indexer_k_quant_and_cache", "_C_cache_ops")
    insert(values, cache, slots, 128, "ue8m0" if format == "indexer-fp8" else "mxfp8")
