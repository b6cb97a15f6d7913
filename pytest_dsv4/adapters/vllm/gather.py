"""vLLM's gathers for a prefill: attention's keys, decoded, and the indexer's, as they are."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.gathering import decoded_keys, places_when_packed, write_rows
from pytest_dsv4.adapters.hardware import MAJOR
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.adapters.vllm.library import operator
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError

_V4 = "vllm.models.deepseek_v4.common.ops.cache_utils"
_V41 = "vllm.models.deepseek_v41.common.ops.cache_utils"
_ROCM = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
_NOT_ON_ROCM = "Triton did not compile it for an AMD GPU"
# gfx942's window is FNUZ, which Triton has no type for on NVIDIA's GPUs.
_ROCM_FORMATS = ("v4", "v4-fnuz") if MAJOR is None or torch.version.hip else ("v4",)

_target = functools.partial(target, "gather", version=str(RELEASE), serves="default")
# Only V4.1's attention has a workspace of 2^31 values, or gathers into a slice of one.
_of_v4 = functools.partial(_target, hardened=("gather.huge-workspace", "gather.out-slice"))
_of_v41 = functools.partial(
    _target,
    unavailable=SINCE_0_35,
)


def _expect_cutedsl() -> None:
    if not locate("has_cutedsl", "vllm.utils.import_utils")():
        raise AdapterError("CuTe DSL is not installed, so vLLM would take its Triton kernel")


@_of_v4(
    name="vllm/gather-cutedsl",
    path="deepseek_v4's dequantize_and_gather_k_cache, in CuTe DSL",
    devices="cuda",
    page_alignment=32,  # it is compiled for such strides
)
def cutedsl(
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    gather_lengths: Tensor | None,
    offset: int,
) -> None:
    _expect_cutedsl()
    gather = locate("dequantize_and_gather_k_cache", _V4)
    gather(out, cache, lengths, gather_lengths, block_table, cache.shape[1], offset)


@_of_v41(
    name="vllm/gather-v41-cutedsl",
    path="deepseek_v41's dequantize_and_gather_k_cache, in CuTe DSL",
    devices="cuda",
    formats=("v4", "v4.1-whole"),
    page_alignment=32,
)
def v41_cutedsl(
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    gather_lengths: Tensor | None,
    offset: int,
) -> None:
    _expect_cutedsl()
    gather = locate("dequantize_and_gather_k_cache", _V41)
    gather(out, cache, lengths, gather_lengths, block_table, cache.shape[1], offset)


@_of_v4(
    name="vllm/gather-triton",
    path="deepseek_v4's dequantize_and_gather_k_cache, without CuTe DSL, as on ROCm",
    simulated=_NOT_ON_ROCM,
    formats=_ROCM_FORMATS,
)
def triton_kernel(
    cache: Tensor,
    format: str,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    gather_lengths: Tensor | None,
    offset: int,
) -> None:
    gather = locate("dequantize_and_gather_k_cache", _V4)
    arguments = (out, cache, lengths, gather_lengths, block_table, cache.shape[1], offset)
    with mock.patch(f"{_V4}.has_cutedsl", return_value=False):
        gather(*arguments, use_fnuz=format == "v4-fnuz")


class _V41InTriton:
    is_rocm = False

    def __call__(
        self,
        cache: Tensor,
        format: str,
        block_table: Tensor,
        lengths: Tensor,
        out: Tensor,
        gather_lengths: Tensor | None,
        offset: int,
    ) -> None:
        gather = locate("dequantize_and_gather_k_cache", _V41)
        # ROCm's caller sizes the grid for a compressed cache.
        longest = out.shape[1] - offset if self.is_rocm and gather_lengths is None else None
        arguments = (out, cache, lengths, gather_lengths, block_table, cache.shape[1], offset)
        with (
            mock.patch(f"{_V41}.has_cutedsl", return_value=False),
            mock.patch(f"{_V41}.current_platform.is_rocm", return_value=self.is_rocm),
        ):
            gather(*arguments, use_fnuz=format == "v4-fnuz", max_gather_len=longest)


@_of_v41(
    name="vllm/gather-v41-triton",
    path="deepseek_v41's dequantize_and_gather_k_cache, without CuTe DSL",
    serves="fallback",
    formats=("v4", "v4.1-whole"),
)
class V41Triton(_V41InTriton):
    pass


@_of_v41(
    name="vllm/gather-v41-fp4",
    path="deepseek_v41's dequantize_and_gather_k_cache, on 288-byte records",
    formats="v4.1-fp4-whole",
)
class V41Fp4(_V41InTriton):
    pass


@_of_v41(
    name="vllm/gather-v41-rocm",
    path="deepseek_v41's dequantize_and_gather_k_cache, as on ROCm",
    simulated=_NOT_ON_ROCM,
    formats=_ROCM_FORMATS,
    hardened="gather.out-slice",
)
class V41Rocm(_V41InTriton):
    is_rocm = True


class _IndexerKeys:
    """Copied into a packed workspace, and decoded here. A surplus row that is written shows."""

    def __call__(
        self, cache: Tensor, format: str, block_table: Tensor, lengths: Tensor, out: Tensor
    ) -> None:
        if len(out) and not out.shape[1]:  # its callers skip a chunk with no key
            return
        rows = out.shape[0] * out.shape[1]
        values, scales = (cache.new_full((rows, size), 255) for size in (cache.shape[2] - 4, 4))
        starts = torch.nn.functional.pad(lengths.cumsum(0).int(), (1, 0))
        keys = values if format == "indexer-mxfp4" else values.view(torch.float8_e4m3fn)
        self.copy(cache, keys, scales, block_table, starts)
        places = places_when_packed(lengths, out)
        written = ((values != 255).any(1) | (scales != 255).any(1))[places]
        write_rows(decoded_keys(values, scales, format)[places], written, out)

    def copy(self, *arguments: Any) -> None:
        raise NotImplementedError


@_of_v4(
    name="vllm/gather-indexer",
    path="cp_gather_indexer_k_quant_cache",
    devices="cuda",
    formats=("indexer-fp8", "indexer-mxfp4", "indexer-fp8-ue8m0"),
)
class Indexer(_IndexerKeys):
    def copy(self, *arguments: Any) -> None:
        operator("cp_gather_indexer_k_quant_cache", "_C_cache_ops")(*arguments)


class _IndexerOnRocm(_IndexerKeys):
    gfx: int
    is_tiled = False

    def copy(self, *arguments: Any) -> None:
        cache, keys, scales, block_table, starts = arguments
        copy, _ = (
            locate("cp_gather_indexer_k_quant_cache_triton", _ROCM),
            locate("_ON_GFX950", _ROCM),
        )
        tokens = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
        requests = torch.bucketize(tokens, starts[1:], out_int32=True, right=True)
        cache, layout = (
            (_in_tiles(cache), {}) if self.is_tiled else (cache, {"cache_layout": "NORMAL"})
        )
        with mock.patch(f"{_ROCM}._ON_GFX950", self.gfx == 950):
            copy(cache, keys, scales, block_table, starts, token_to_seq=requests, **layout)


def _in_tiles(cache: Tensor) -> Tensor:
    """A copy at the same stride, with each page's values in tiles of 16 tokens by 16 bytes."""
    tiled = cache.new_empty_strided(cache.shape, cache.stride()).copy_(cache)
    values = tiled.flatten(1)[:, : cache.shape[1] * 128]
    values.copy_(values.view(len(cache), -1, 16, 8, 16).transpose(2, 3).flatten(1))
    return tiled


_on_rocm = functools.partial(_of_v4, formats="indexer-fp8", simulated=_NOT_ON_ROCM)
_flat = functools.partial(
    _on_rocm, unavailable=RELEASE.lacks("gather of untiled pages on ROCm", "0.34.0")
)


@_flat(
    name="vllm/gather-indexer-gfx942",
    path="cp_gather_indexer_k_quant_cache_triton, as gfx942",
    formats="indexer-fnuz",
)
class IndexerGfx942(_IndexerOnRocm):
    gfx = 942


@_flat(name="vllm/gather-indexer-gfx950", path="cp_gather_indexer_k_quant_cache_triton, as gfx950")
class IndexerGfx950(_IndexerOnRocm):
    gfx = 950


@_on_rocm(
    name="vllm/gather-indexer-tiled",
    path="cp_gather_indexer_k_quant_cache_triton, as gfx950, on V4.1's tiled pages",
    simulated=f"{_NOT_ON_ROCM}, and the adapter tiled a copy of the cache",
    page_sizes=(64, 32, 128, 256),  # whole tiles
    huge_caches=False,  # for the copy's sake
)
class IndexerTiled(_IndexerOnRocm):
    gfx, is_tiled = 950, True
