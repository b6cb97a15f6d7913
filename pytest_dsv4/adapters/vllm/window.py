"""vLLM's lists of each token's window: the kernel, and the builders that launch it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.slot_lists import dense_rows
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.adapters.vllm.slots import (
    ROCM,
    ROCM_V41,
    SWA,
    Listed,
    default_slots,
    from_any_platform,
)
from pytest_dsv4.core.errors import AdapterError

_V41 = "vllm.models.deepseek_v41"
_NEXT_N = 6
_OF_V4 = ("window", "live", *["draft_block"] * (SINCE_0_35 is None))

_builder = functools.partial(
    default_slots,
    simulated="the builder had a made-up config, and FlashMLA's schedule was left empty",
)


@default_slots(
    name="vllm/window", path="_COMPUTE_SWA_INDICES_AND_LENS_KERNEL", unavailable=SINCE_0_35
)
def window_kernel(
    requests: Tensor,
    live: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    block_table: Tensor,
    window_starts: Tensor | None,
    page_size: int,
    window: int,
) -> Listed:
    slots, counts = requests.new_zeros(len(requests), 1, window), torch.ones_like(requests)
    floors = torch.zeros_like(seq_lens) if window_starts is None else window_starts
    batch = (query_start_loc, seq_lens, requests, live, block_table, page_size, floors)
    launch = locate("_COMPUTE_SWA_INDICES_AND_LENS_KERNEL", SWA)
    launch(
        slots, counts, window, window, counts, counts, *batch, num_tokens=len(live), token_offset=0
    )
    return slots[:, 0], counts


def _config(tokens: int, window: int, drafts: int, dspark: bool) -> SimpleNamespace:
    most = 2 * tokens + 16
    return SimpleNamespace(
        speculative_config=SimpleNamespace(
            num_speculative_tokens=drafts,
            max_num_new_slots_for_drafting=0,
            parallel_drafting=False,
            use_dspark=lambda: dspark,
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=most, max_num_batched_tokens=most),
        model_config=SimpleNamespace(
            max_model_len=2**20,
            hf_config=SimpleNamespace(sliding_window=window, compress_ratios=[1]),
            get_num_attention_heads=lambda parallel: 64,
        ),
        parallel_config=SimpleNamespace(prefill_context_parallel_size=1),
        cache_config=SimpleNamespace(cache_dtype="fp8_ds_mla"),
        kv_transfer_config=None,
    )


@contextlib.contextmanager
def _simulated() -> Iterator[None]:
    locate("get_mla_metadata", SWA)
    try:
        with mock.patch(f"{SWA}.get_mla_metadata", return_value=(None, None)):
            yield
    except AttributeError as problem:
        if isinstance(problem.obj, SimpleNamespace):
            raise AdapterError(f"the adapter's config lacks {problem.name!r}") from None
        raise


@_builder(
    name="vllm/window-builder",
    path="DeepseekSparseSWAMetadataBuilder",
    features=_OF_V4,
    devices=("cpu", "cuda") if RELEASE.is_after("0.27.1") else "cuda",  # it pinned host memory
)
class Builder:
    """It finds each token's request by itself, and splits the batch into decodes and prefills."""

    builder = ("DeepseekSparseSWAMetadataBuilder", SWA)

    def __init__(
        self, num_tokens: int, page_size: int, window: int, draft_block: int, device: torch.device
    ) -> None:
        drafts = draft_block or self.longest_decode(num_tokens) - 1
        config = _config(num_tokens, window, drafts, dspark=bool(draft_block))
        spec = locate("MLAAttentionSpec", "vllm.v1.kv_cache_interface")
        cache = spec(block_size=page_size, num_kv_heads=1, head_size=512, dtype=torch.uint8)
        kind = from_any_platform(*self.builder)
        with _simulated():
            self._builder = kind(cache, ["layer"], config, device)
        self._slot_mapping = torch.zeros(num_tokens, dtype=torch.int64, device=device)
        self._causal = not draft_block

    def longest_decode(self, num_tokens: int) -> int:
        return _NEXT_N

    def plan(
        self,
        live: Tensor,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        block_table: Tensor,
        window_starts: Tensor | None,
    ) -> None:
        lengths = seq_lens.cpu()
        common = locate("CommonAttentionMetadata", "vllm.v1.attention.backend")(
            query_start_loc=query_start_loc,
            query_start_loc_cpu=query_start_loc_cpu,
            seq_lens=seq_lens,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(seq_lens),
            num_actual_tokens=len(live),
            max_query_len=int(query_start_loc_cpu.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=block_table,
            slot_mapping=self._slot_mapping.copy_(live).sub_(1),  # -1 for padding
            causal=self._causal,
        )
        floors = {} if window_starts is None else {"replay_start": window_starts}
        with _simulated():
            self.built = self._builder.build(0, common, **floors)

    def decodes(self) -> Listed:
        return self.built.decode_swa_indices[:, 0], self.built.decode_swa_lens

    def __call__(self) -> Listed:
        built, (slots, counts) = self.built, self.decodes()
        if not built.num_prefill_tokens:
            return slots, counts
        prefills = built.prefill_swa_indices[:, 0]
        return torch.cat((slots, prefills)), torch.cat((counts, built.prefill_swa_lens))


@_builder(
    name="vllm/window-builder-v41",
    path="DeepseekV41SparseSWAMetadataBuilder",
    unavailable=SINCE_0_35,
)
class BuilderV41(Builder):
    builder = ("DeepseekV41SparseSWAMetadataBuilder", f"{_V41}.sparse_mla")


@_builder(
    name="vllm/window-between-drafts",
    path="DeepseekSparseSWAMetadataBuilder.update_draft_decode_metadata",
    features=_OF_V4,
    unavailable=SINCE_0_35,
)
class BetweenDrafts(Builder):
    """What `build` made is wiped, so that the update, inside the graph, has to make all of it."""

    def longest_decode(self, num_tokens: int) -> int:
        return max(2, num_tokens)

    def __call__(self) -> Listed:
        for made in (*self.decodes(), self.built.token_to_req_indices, self.built.is_valid_token):
            made.zero_()
        with _simulated():
            self._builder.update_draft_decode_metadata(self.built)
        return self.decodes()


@_builder(
    name="vllm/window-builder-rocm",
    path="DeepseekV4ROCMAiterSparseSWAMetadataBuilder, and its ragged rows",
    features=_OF_V4,
    converted=True,
    unavailable=SINCE_0_35,
)
class BuilderRocm(Builder):
    builder = ("DeepseekV4ROCMAiterSparseSWAMetadataBuilder", ROCM)

    def decodes(self) -> Listed:
        built = self.built
        if not built.num_decode_tokens:
            return super().decodes()
        ragged = (built.decode_swa_ragged_indices, built.decode_swa_ragged_indptr)
        return dense_rows(*ragged, built.decode_swa_width)


@_builder(
    name="vllm/window-builder-v41-rocm",
    path="DeepseekV41ROCMAiterSparseSWAMetadataBuilder, and its ragged rows",
    converted=True,
    unavailable=SINCE_0_35,
)
class BuilderV41Rocm(BuilderRocm):
    builder = ("DeepseekV41ROCMAiterSparseSWAMetadataBuilder", ROCM_V41)
