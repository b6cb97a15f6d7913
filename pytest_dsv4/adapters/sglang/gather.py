"""SGLang's gathers. All but `GetKAndS` take a list of slots, which the adapter makes."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.gathering import (
    decoded_keys,
    live_rows,
    places_when_packed,
    slots_of,
    write_rows,
)
from pytest_dsv4.adapters.hardware import MAJOR
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

_DEQUANT = f"{OPS}.dsv4.dequant_k_cache"
_POOLS = "sglang.srt.mem_cache.deepseek_v4_memory_pool"
_KVCACHE = "sglang.kernels.ops.kvcache"
LAYOUTS = {
    "v4": "v4",
    "v4.1-split": "v41",
    "v4.1-whole": "v41_new",
    "v4.1-fp4-split": "v41_fp4",
    "v4.1-fp4-whole": "v41_fp4_new",
}

_target = functools.partial(
    target,
    "gather",
    version=str(RELEASE),
    serves="default",
    unavailable=SINCE_1_0_1,
    hardened="gather.huge-workspace",  # its requests lie end to end
)


def _padded_pages(cache: Tensor) -> Tensor:
    """As SGLang holds attention's caches: each page is a row, with its padding."""
    return cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))


@_target(name="sglang/gather", path="dequantize_k_cache_paged_dsv4", formats=tuple(LAYOUTS))
def dequantise(
    cache: Tensor,
    format: str,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    gather_lengths: Tensor | None,
) -> None:
    """The kernel writes each row of `out` itself. Those that take no token are put back."""
    gather = locate("dequantize_k_cache_paged_dsv4", _DEQUANT)
    counts = lengths if gather_lengths is None else gather_lengths
    slots, before = slots_of(cache, block_table, lengths, counts, out), out.clone()
    calls = (
        [(slots.flatten(), out.flatten(0, 1))]
        if out.is_contiguous()
        else zip(slots, out, strict=True)
    )
    # It refuses V4.1's records without a GPU of SM80 or later.
    arch = locate("current_arch", _DEQUANT)() if out.is_cuda else mock.Mock()
    with mock.patch(f"{_DEQUANT}.current_arch", return_value=arch):
        for listed, rows in calls:
            gather(_padded_pages(cache), listed, cache.shape[1], rows[:, None], LAYOUTS[format])
    write_rows(before, ~live_rows(counts, out), out)


@_target(
    name="sglang/gather-split-pages",
    path="flash_mla_sm120._split_kv_pages_to_64, read back by dequantize_k_cache_paged_ref",
    page_sizes=(256, 128),  # it asserts multiples of 64, and leaves 64 alone
    huge_caches=MAJOR is not None,  # it has a program for each page of the cache
    subnormals=False,  # the reader flushes them
)
def split_pages(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor, gather_lengths: Tensor | None
) -> None:
    split = locate("_split_kv_pages_to_64", f"{OPS}.flash_mla_sm120")
    read = locate(
        "dequantize_k_cache_paged_ref", "sglang.test.kernels.deepseek_v4.k_cache_reference"
    )
    counts = lengths if gather_lengths is None else gather_lengths
    slots, live = slots_of(cache, block_table, lengths, counts, out), live_rows(counts, out)
    pages = split(cache[:, :, None], cache.shape[1], touched_indices=slots.where(live, -1))
    write_rows(read(_padded_pages(pages), slots.flatten(), 64), live, out)


@_target(
    name="sglang/gather-indexer", path="GetKAndS", formats=("indexer-fp8", "indexer-fp8-ue8m0")
)
def indexer_keys(
    cache: Tensor, format: str, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    values, scales = locate("GetKAndS", f"{_KVCACHE}.dsa_index_k_cache").execute(
        SimpleNamespace(index_page_size=cache.shape[1], index_key_bytes_per_token=128),
        cache.flatten(1),
        page_indices=block_table,
        seq_len_tensor=lengths,
        seq_len_sum=out.shape[0] * out.shape[1],
        max_seq_len=out.shape[1],
    )
    rows = decoded_keys(values, scales, format)[places_when_packed(lengths, out)]
    write_rows(rows, live_rows(lengths, out), out)


_of_fp4_keys = functools.partial(_target, formats="indexer-mxfp4")


def _write_fp4_keys(payload: Tensor, scales: Tensor, lengths: Tensor, out: Tensor) -> None:
    values, held = payload.view(torch.uint8), scales[:, None].view(torch.uint8)
    write_rows(decoded_keys(values, held, "indexer-mxfp4"), live_rows(lengths, out), out)


def _indexer_pool(cache: Tensor) -> SimpleNamespace:
    return SimpleNamespace(
        use_fp4_indexer=True,
        start_layer=0,
        page_size=cache.shape[1],
        index_k_with_scale_buffer=[cache.flatten(1)],
    )


@_of_fp4_keys(name="sglang/gather-fp4", path="gather_fp4_index_k")
def fp4_keys(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    gather = locate("gather_fp4_index_k", f"{_KVCACHE}.dsv4_fp4_index_k_cache")
    slots = slots_of(cache, block_table, lengths, lengths, out).flatten()
    payload, scales = gather(cache.flatten(1), slots, page_size=cache.shape[1])
    _write_fp4_keys(payload, scales, lengths, out)


@_of_fp4_keys(
    name="sglang/gather-fp4-torch",
    path="the torch branch of DeepSeekV4IndexerPool.get_index_k_fp4",
    serves="other-model",
    devices="cpu",
)
def fp4_keys_in_torch(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    slots = slots_of(cache, block_table, lengths, lengths, out).flatten()
    pool = locate("DeepSeekV4IndexerPool", _POOLS)
    payload, scales = pool.get_index_k_fp4(_indexer_pool(cache), 0, slots)
    _write_fp4_keys(payload, scales, lengths, out)


@_of_fp4_keys(
    name="sglang/gather-fp4-dequant",
    path="DeepSeekV4IndexerPool.get_index_k_dequant",
    serves="fallback",
    capturable=False,  # each call copies its table of values from the host
)
def fp4_keys_decoded(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    slots = slots_of(cache, block_table, lengths, lengths, out).flatten()
    pool = locate("DeepSeekV4IndexerPool", _POOLS)
    write_rows(
        pool.get_index_k_dequant(_indexer_pool(cache), 0, slots), live_rows(lengths, out), out
    )
