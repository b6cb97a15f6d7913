"""SGLang's lists of slots: for the window, for top-k's picks, and for both in prefill.

SGLang keeps no table of pages, but the slot of every token. For the window that is a slot of the
full pool, and a second table leads from there to the window's cache.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, RELEASE, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.metadata import BACKEND, KERNELS, PAGE_SIZE
from pytest_dsv4.adapters.slot_lists import held_at
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError

_DSPARK = "sglang.kernels.ops.speculative.dspark.dspark_attn_metadata"
_INDEXER = f"{OPS}.dsv4.fp4_indexer"
_ROW_ALIGNMENT = 64

Listed = tuple[Tensor, Tensor]

_default = functools.partial(target, "slots", version=str(RELEASE), serves="default")
_recent = functools.partial(_default, unavailable=SINCE_1_0_1)
# They go through int32 slots of tokens, which a pool of entries at ratio 128 would overflow.
_of_v41 = functools.partial(_recent, compress_ratios=(1, 2, 4))


def _token_slots(table: Tensor, page_size: int) -> Tensor:
    within = torch.arange(page_size, dtype=torch.int32, device=table.device)
    return (table[:, :, None] * page_size + within).flatten(1)


def _pools(table: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """`req_to_token`, as strided as `table` is, and `full_to_swa`, which ends in -1."""
    slots = _token_slots(table, page_size)
    full = torch.arange(slots.numel(), 0, -1, dtype=torch.int32, device=table.device)
    gapped = torch.nn.functional.pad(full.view_as(slots), (0, table.stride(0) - table.shape[1]))
    mapping = torch.nn.functional.pad(slots.flatten().flip(0).long(), (1, 0))
    return gapped[:, : slots.shape[1]], torch.nn.functional.pad(mapping, (0, 1), value=-1)


@_default(
    name="sglang/window",
    path="BuildCausalSwaPageIndices.triton, with the lengths of BuildPageTablePositions.triton",
)
def causal_window(
    positions: Tensor, requests: Tensor, block_table: Tensor, page_size: int, window: int
) -> Listed:
    req_to_token, full_to_swa = _pools(block_table, page_size)
    batch = {
        "req_to_token": req_to_token,
        "req_pool_indices_repeated": requests.long(),
        "seq_lens_casual": positions.int() + 1,
        "swa_window": window,
    }
    pages = locate("BuildPageTablePositions", *KERNELS).triton(
        **batch, max_seq_len=1, page_size=PAGE_SIZE
    )
    slots = locate("BuildCausalSwaPageIndices", *KERNELS).triton(
        **batch, full_to_swa_mapping=full_to_swa, page_index_aligned_size=_ROW_ALIGNMENT
    )
    return slots, pages.swa_topk_lengths


@contextlib.contextmanager
def _simulated(module: str, stand_ins: tuple[object, ...]) -> Iterator[None]:
    try:
        with (
            mock.patch(f"{module}._create_flashmla_metadata", return_value=None),
            mock.patch(f"{KERNELS[0]}._inputs_on_cuda", return_value=True),
        ):
            yield
    except AttributeError as problem:
        if any(problem.obj is each for each in stand_ins) or problem.obj is None:
            raise AdapterError(f"the adapter does not simulate this backend: {problem}") from None
        raise


_backend = functools.partial(
    _recent,
    windows=128,  # a constant of the backend
    simulated="the backend had only its pools, and FlashMLA's schedule was left empty",
)


@_backend(name="sglang/window-backend", path="DeepseekV4AttnBackend.make_core_attn_metadata")
class Backend:
    name, module = "DeepseekV4AttnBackend", BACKEND

    def __call__(
        self,
        positions: Tensor,
        requests: Tensor,
        block_table: Tensor,
        window_starts: Tensor | None,
        page_size: int,
        window: int,
    ) -> Listed:
        req_to_token, full_to_swa = _pools(block_table, page_size)
        backend = object.__new__(locate(self.name, self.module))
        pool = SimpleNamespace(request_window=None, full_to_swa_index_mapping=full_to_swa)
        pool.translate_loc_from_full_to_swa = full_to_swa.__getitem__
        vars(backend).update(
            req_to_token=req_to_token,
            token_to_kv_pool=pool,
            page_size=PAGE_SIZE,
            index_topk=512,
            low_ratios=(),
            present_ratios=(4, 128),
            trtllm_attn=False,
            cuda_int32_kwargs={"device": requests.device, "dtype": torch.int32},
        )
        with _simulated(self.module, (backend, pool)):
            built = backend.make_core_attn_metadata(
                req_to_token=req_to_token,
                req_pool_indices_repeated=requests.long(),
                seq_lens_casual=positions.int() + 1,
                max_seq_len=1,
                out_loc=torch.zeros_like(positions),
                need_compress=False,
                swa_replay_start=None if window_starts is None else window_starts[requests],
            )
        return built.swa_page_indices, built.swa_topk_lengths


@_backend(
    name="sglang/window-rocm",
    path="DeepseekV4HipRadixBackend.make_core_attn_metadata, and its get_swa_page_indices",
)
class BackendRocm(Backend):
    name, module = "DeepseekV4HipRadixBackend", f"{BACKEND}_hip_radix"


@_recent(
    name="sglang/dspark-window",
    path="ComputeDsparkWindowGather.triton and BuildDsparkSwaPageIndices.triton",
    requires="draft_block",
)
def dspark_window(
    positions: Tensor,
    requests: Tensor,
    block_table: Tensor,
    window_starts: Tensor | None,
    page_size: int,
    window: int,
    draft_block: int,
) -> Listed:
    req_to_token, full_to_swa = _pools(block_table, page_size)
    sizes = {"block_size": draft_block, "swa_window": window}
    gather = locate("ComputeDsparkWindowGather", _DSPARK).triton(
        seq_lens_casual=positions.int() + 1,
        req_pool_indices_repeated=requests.long(),
        valid_from=window_starts,
        **sizes,
    )
    slots, counts = locate("BuildDsparkSwaPageIndices", _DSPARK).triton(
        req_to_token=req_to_token,
        full_to_swa_mapping=full_to_swa,
        req_pool_indices_per_request=gather.req_pool_indices_per_request,
        offsets=gather.offsets,
        invalid=gather.invalid,
        out_loc=req_to_token[requests, positions].long(),
        context_lens=gather.context_lens,
        page_index_aligned_size=_ROW_ALIGNMENT,
        **sizes,
    )
    return slots, counts


@_recent(
    name="sglang/combine",
    path="SparsePrefillChunkCache: build_swa_token_ids and combine_topk_swa_indices",
    simulated="the rows of the gathered workspace were replaced by the slots that they copy",
    capturable=False,  # it sizes the workspace on the host
    requires="window",
)
def combine(
    indices: Tensor | None,
    positions: Tensor,
    block_table: Tensor,
    window_table: Tensor | None,
    seq_lens: Tensor,
    query_start_loc_cpu: Tensor,
    page_size: int,
    window: int,
    compress_ratio: int,
) -> Listed:
    queries = [count for count in query_start_loc_cpu.diff().tolist() if count]
    seq_lens, device = seq_lens[: len(queries)], seq_lens.device
    lengths, query_lens = seq_lens.tolist(), seq_lens.new_tensor(queries)
    table = block_table if window_table is None else window_table
    req_to_token, full_to_swa = _pools(table.flip(0), page_size)
    rows = torch.arange(len(queries), dtype=torch.int32, device=device)
    chunk = locate("SparsePrefillChunkCache", f"{LAYERS}.dsv4.sparse_prefill_utils").build(
        seq_lens=seq_lens,
        extend_seq_lens=query_lens,
        query_lens=query_lens,
        query_pos=positions.int(),
        req_pool_indices=len(table)
        - 1
        - rows,  # so that a place in the batch is no row of the pool
        req_to_token=req_to_token,
        full_to_swa=full_to_swa,
        swa_window_size=window,
        swa_page_size=page_size,
        num_qo_tokens=len(positions),
        max_seq_len=max(lengths, default=0),
        total_swa=sum(min(n, q + window - 1) for n, q in zip(lengths, queries, strict=True)),
        seq_lens_cpu=lengths,
        query_lens_cpu=queries,
    )
    if indices is None:
        return held_at(chunk.c0_combined_indices, chunk.swa_token_ids), chunk.c0_combined_lens
    page_table = block_table[rows.repeat_interleave(query_lens)]
    gather = chunk.ensure_compressed(compress_ratio, page_table, page_size)
    combined, counts = chunk.combine_compressed(compress_ratio, indices)
    return held_at(combined, torch.cat((gather.flat_token_ids, chunk.swa_token_ids))), counts


# These three write no count. Attention's is then the least of k and the token's length.


@_of_v41(
    name="sglang/flat-selection",
    path="prefill_k_slots and flat_selection_slots",
    capturable=False,  # it sizes the slots on the host
)
def flat_selection(
    indices: Tensor,
    lengths: Tensor,
    requests: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    page_size: int,
    compress_ratio: int,
) -> Listed:
    flat = locate("prefill_k_slots", f"{LAYERS}.dsv4.v41_indexer.scoring")(
        req_to_token=_token_slots(block_table.flip(0), page_size * compress_ratio),
        req_pool_indices=torch.arange(len(seq_lens) - 1, -1, -1, device=seq_lens.device),
        seq_lens_cpu=seq_lens.tolist(),
        ratio=compress_ratio,
    )
    entries, slots = seq_lens // compress_ratio, indices.new_zeros(indices.shape)
    starts = (entries.cumsum(0) - entries).int()[requests]
    locate("flat_selection_slots", _INDEXER)(indices, starts, flat, slots)
    return slots, lengths.clamp(max=indices.shape[1])


@_of_v41(name="sglang/finish-topk", path="finish_paged_indexer_topk")
def finish_topk(
    indices: Tensor,
    lengths: Tensor,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    compress_ratio: int,
) -> Listed:
    req_to_token = _token_slots(block_table, page_size * compress_ratio)
    scores = torch.zeros(block_table.shape[1] * page_size, device=indices.device)
    slots = indices.new_zeros(indices.shape)
    batch = (indices, scores.expand(len(indices), -1), lengths, requests.long(), req_to_token)
    locate("finish_paged_indexer_topk", _INDEXER)(*batch, slots, None, compress_ratio, True)
    return slots, lengths.clamp(max=indices.shape[1])


@_of_v41(name="sglang/fill-all", path="fill_all_compressed_indices")
def fill_all(
    lengths: Tensor,
    requests: Tensor,
    block_table: Tensor,
    page_size: int,
    k: int,
    compress_ratio: int,
) -> Listed:
    slots = lengths.new_zeros(len(lengths), k)
    sizes = {"compress_ratio": compress_ratio, "page_size": page_size * compress_ratio}
    fill = locate("fill_all_compressed_indices", f"{OPS}.dsv4.metadata_kernel")
    fill(block_table[requests], lengths, slots, **sizes)
    return slots, lengths
