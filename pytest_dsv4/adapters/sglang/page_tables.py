"""The kernels that give each token its request's pages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.fake_cuda import as_if_on_gpu
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.metadata import (
    KERNELS,
    PAGE_SIZE,
    after_expansion,
    expanded,
    pool_of,
)

_INDEX_PAGE_SIZE = 64
_table_target = functools.partial(after_expansion, requires="block_table", least_context=1)

Tabled = tuple[Tensor, Tensor]


class _FromSlots:
    """SGLang keeps no table of pages, but the slot of every token."""

    def __call__(
        self,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        num_tokens: int,
        block_table: Tensor,
    ) -> Tabled:
        contexts, rows = expanded(seq_lens, query_start_loc, query_start_loc_cpu, num_tokens)
        within = torch.arange(PAGE_SIZE, dtype=torch.int32, device=block_table.device)
        slots = (pool_of(block_table)[:, :, None] * PAGE_SIZE + within).flatten(1)
        return self.build(slots, rows, contexts)

    def build(self, slots: Tensor, rows: Tensor, contexts: Tensor) -> Tabled:
        raise NotImplementedError


def _with_positions(
    build: Callable[..., Any], slots: Tensor, rows: Tensor, contexts: Tensor
) -> Tabled:
    built = build(
        req_to_token=slots,
        req_pool_indices_repeated=rows,
        seq_lens_casual=contexts,
        max_seq_len=slots.shape[1],
        page_size=PAGE_SIZE,
        swa_window=128,
    )
    return built.seq_lens_casual, built.page_table


@_table_target(name="sglang/page-table", path="BuildPageTablePositions.triton", prefills=True)
class PageTable(_FromSlots):
    def build(self, slots: Tensor, rows: Tensor, contexts: Tensor) -> Tabled:
        build = locate("BuildPageTablePositions", *KERNELS).triton
        return _with_positions(build, slots, rows, contexts)


@_table_target(
    name="sglang/page-table-small",
    path="build_page_table_positions_small",
    hardened="metadata.many-requests",  # its caller stops at 384 tokens
    unavailable=SINCE_1_0_1,
)
class PageTableSmall(_FromSlots):
    def build(self, slots: Tensor, rows: Tensor, contexts: Tensor) -> Tabled:
        build = locate("build_page_table_positions_small", *KERNELS)
        return _with_positions(build, slots, rows, contexts)


@_table_target(
    name="sglang/page-table-rocm",
    path="attn_glue_hip.page_table_from_req_to_token",
    prefills=True,
    unavailable=SINCE_1_0_1,
)
class PageTableRocm(_FromSlots):
    def build(self, slots: Tensor, rows: Tensor, contexts: Tensor) -> Tabled:
        build = locate("page_table_from_req_to_token", f"{OPS}.dsv4.attn_glue_hip")
        return contexts, build(slots, rows, slots.shape[1], PAGE_SIZE)


@_table_target(
    name="sglang/index-page-table",
    path="expand_index_page_table, on its Triton kernel",
    block_sizes=(PAGE_SIZE, PAGE_SIZE // 2),  # the entries of a page, at ratios 1 and 2
    prefills=True,
    converted=True,
    unavailable=SINCE_1_0_1,
)
def index_page_table(
    seq_lens: Tensor,
    query_start_loc: Tensor,
    query_start_loc_cpu: Tensor,
    num_tokens: int,
    block_table: Tensor,
    block_size: int,
) -> Tabled:
    """Page p becomes the n index pages from n * p. One stands for it, a different one each time."""
    contexts, rows = expanded(seq_lens, query_start_loc, query_start_loc_cpu, num_tokens)
    pages, n = pool_of(block_table)[rows], block_size // _INDEX_PAGE_SIZE
    table = locate("expand_index_page_table", f"{LAYERS}.dsv4.metadata")(
        as_if_on_gpu(pages),
        full_page_size=PAGE_SIZE,
        compress_ratio=PAGE_SIZE // block_size,
        index_page_size=_INDEX_PAGE_SIZE,
    )
    token, page = (torch.arange(size, device=pages.device) for size in pages.shape)
    part = (token[:, None] + page) % n
    # No division, which would round a wrong index page to the right page.
    return contexts, table.gather(1, page * n + part) - part - (n - 1) * pages
