"""vLLM's compressor layers, after their projection, with their own builders and state caches."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import MAJOR
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, SINCE_0_35
from pytest_dsv4.adapters.vllm.simulation import StandIn
from pytest_dsv4.core.declaring import target

_V4 = "vllm.models.deepseek_v4.compressor"
_V41 = "vllm.models.deepseek_v41.compressor"
_V4_KERNELS = "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache"
_V41_KERNELS = "vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache"
_HAS_FP4 = (MAJOR or 0) >= 10  # its kernels convert to e2m1 with an instruction of SM100's
_NOT_ON_ROCM = "Triton did not compile it for an AMD GPU"

_compressor = functools.partial(
    target,
    "compress",
    version=str(RELEASE),
    serves="default",
    contiguous=True,  # it splits one projection itself
    unavailable=SINCE_0_35,
)
# Blocks are 256 tokens, and its cache specs pad each page to 576 bytes.
_v4_compressor = functools.partial(_compressor, page_sizes=(64, 2), page_alignment=576)
_v41_compressor = functools.partial(
    _compressor, ratios=(2, 1), widths=512, page_sizes=(64, 32, 128), latent=True
)


class _Layer:
    """The real layer, but for its projection. Its state starts as NaN, as a shared pool may."""

    module: str
    is_rocm = False

    def __init__(
        self,
        ratio: int,
        width: int,
        epsilon: float,
        next_n: int,
        max_requests: int,
        max_tokens: int,
        max_seq_len: int,
        position_bias: Tensor,
        norm_weight: Tensor,
        cos_sin: Tensor,
        format: str | None,
        device: torch.device,
    ) -> None:
        self.next_n, self.format, self.device = next_n, format, device
        self.rotary = StandIn(cos_sin_cache=cos_sin)
        self.metadata: dict[str, Any] = {}
        self.config = config = StandIn(
            num_speculative_tokens=next_n - 1,
            speculative_config=StandIn() if next_n > 1 else None,
            scheduler_config=StandIn(
                max_num_seqs=max_requests, max_num_batched_tokens=max_tokens, async_scheduling=False
            ),
            model_config=StandIn(
                max_model_len=max_seq_len,
                hf_config=StandIn(qk_rope_head_dim=64, rms_norm_eps=epsilon),
            ),
            cache_config=StandIn(cache_dtype="fp8_ds_mla"),
            parallel_config=StandIn(prefill_context_parallel_size=1),
            compilation_config=StandIn(static_forward_context={}),
            kernel_config=StandIn(enable_jit_warmup=False),
            kv_transfer_config=None,
        )
        build, options = locate("DeepseekCompressor", self.module), {"k_cache_prefix": "entries"}
        if format == "indexer-mxfp4":
            build = functools.partial(build, use_fp4_cache=True)
        with (
            self.running(),
            mock.patch(f"{self.module}.RMSNorm", return_value=StandIn(weight=norm_weight)),
            mock.patch(f"{self.module}.DeepseekV4CompressorKVScoreLinear"),
        ):
            self.layer = layer = build(config, ratio, 0, width, **options)
            if ratio > 2:
                layer.ape.copy_(position_bias)
            if (state := layer.state_cache) is not None:
                spec = state.get_kv_cache_config(config).spec
                builder = locate("CompressorMetadataBuilder", self.module)
                self.builder = builder(spec, [state.prefix], config, device)
                blocks, columns = self.size_state(max_requests, max_tokens, max_seq_len)
                pool = cos_sin.new_full((blocks + 1, 1, spec.block_size, spec.head_size), torch.nan)
                pool[0] = 0  # the null block
                state.bind_kv_cache(pool)
                self.table = torch.zeros(max_requests, columns, dtype=torch.int32, device=device)
                self.state_slots = torch.zeros(max_tokens, dtype=torch.int64, device=device)

    def size_state(self, max_requests: int, max_tokens: int, max_seq_len: int) -> tuple[int, int]:
        """Its blocks, and the columns of its block table."""
        raise NotImplementedError

    def schedule(self, chunks: list[tuple[int, int, int]], table: Tensor, slots: Tensor) -> None:
        """Fills the block table and the state's slots, from each place, start and end."""
        raise NotImplementedError

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        platform = StandIn(
            device_type=self.device.type,
            is_cuda=lambda: not self.is_rocm,
            is_rocm=lambda: self.is_rocm,
            is_xpu=lambda: False,
            is_cpu=lambda: False,
        )
        with mock.patch.multiple(
            self.module,
            current_platform=platform,
            get_current_vllm_config=lambda: self.config,
            get_forward_context=lambda: StandIn(attn_metadata=self.metadata),
        ):
            yield

    def plan(self, positions: Tensor, requests: Tensor, query_start_loc: Tensor) -> None:
        if self.layer.state_cache is None:
            return
        starts, places, at = query_start_loc.cpu(), requests.tolist(), positions.tolist()
        rows = itertools.pairwise(starts.tolist())
        chunks = [(places[a], at[a], at[b - 1] + 1) for a, b in rows if a < b]
        table = torch.zeros(self.table.shape, dtype=torch.int32)
        slots = torch.full((len(at),), -1)
        self.schedule(chunks, table, slots)
        lengths = torch.zeros(len(table), dtype=torch.int32)
        lengths[: len(chunks)] = torch.tensor([end for _, _, end in chunks])
        common = locate("CommonAttentionMetadata", "vllm.v1.attention.backend")(
            query_start_loc=query_start_loc,
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(self.device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(table),
            num_actual_tokens=len(at),
            max_query_len=int(starts.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table.copy_(table),
            slot_mapping=self.state_slots[: len(at)].copy_(slots),
            positions=positions,
        )
        with self.running():
            self.metadata[self.layer.state_cache.prefix] = self.builder.build(0, common)

    def store_into(self, cache: Tensor | None, slots: Tensor) -> None:
        self.config.compilation_config.static_forward_context["entries"] = StandIn(kv_cache=cache)
        self.metadata["entries"] = StandIn(slot_mapping=slots)


class _PagedState(_Layer):
    """V4's state: pages that a request takes as it grows, and frees as they leave its window."""

    module = _V4

    def size_state(self, max_requests: int, max_tokens: int, max_seq_len: int) -> tuple[int, int]:
        size, window = self.layer.state_cache.block_size, self.layer.state_cache.sliding_window
        count = (max_tokens + max_requests * (window + self.next_n)) // size + 3 * max_requests
        self.free = [*range(count, 0, -2), *range(count - 1, 0, -2)]
        self.owned: dict[int, dict[int, int]] = {}
        self.stands: dict[int, int] = {}
        """For each place, how many of its tokens are sure not to be rejected."""
        return count, max_seq_len // size

    def schedule(self, chunks: list[tuple[int, int, int]], table: Tensor, slots: Tensor) -> None:
        size, window = self.layer.state_cache.block_size, self.layer.state_cache.sliding_window
        self.stands.update((place, start) for place, start, _ in chunks)
        for place, blocks in self.owned.items():
            stands = self.stands[place]
            unneeded = [i for i in blocks if not stands or (i + 1) * size <= stands - window + 1]
            self.free += map(blocks.pop, unneeded)
        first = 0
        for row, (place, start, end) in enumerate(chunks):
            blocks = self.owned.setdefault(place, {})
            for index in range(start // size, (end - 1) // size + 1):
                blocks[index] = blocks.get(index) or self.free.pop()
            table[row, list(blocks)] = table.new_tensor(list(blocks.values()))
            at = torch.arange(start, end)
            slots[first : first + len(at)] = table[row, at // size] * size + at % size
            first, self.stands[place] = first + len(at), max(start + 1, end - self.next_n + 1)

    def __call__(self, kv_gate: Tensor, positions: Tensor, cache: Tensor, slots: Tensor) -> Any:
        units = 304 if cache.is_cuda else 2  # as an MI300X has, or few, for the interpreter's sake
        self.store_into(cache, slots)
        with (
            self.running(),
            mock.patch.multiple(
                _V4_KERNELS,
                mqa_logits_use_mx_scales=lambda: self.format == "indexer-fp8-ue8m0",
                _n_cu=lambda: units,
            ),
        ):
            self.layer(kv_gate, positions, self.rotary)


@_v4_compressor(
    name="vllm/compress-cutedsl",
    path="DeepseekCompressor: save_partial_states, then CuTe DSL",
    devices="cuda",
    ratios=(4, 128),
    widths=512,
    formats="v4",
)
class CuteDsl(_PagedState):
    def __call__(
        self, kv_gate: Tensor, positions: Tensor, cache: Tensor | None, slots: Tensor | None
    ) -> Tensor | None:
        if cache is not None and slots is not None:
            super().__call__(kv_gate, positions, cache, slots)
            return None
        # Plain rows of bf16, as for FlashInfer's attention, with a slot for each token.
        tokens = len(positions)
        rows = kv_gate.new_zeros(tokens // 64 + 2, 64, 512, dtype=torch.bfloat16)
        super().__call__(kv_gate, positions, rows, torch.arange(tokens, device=rows.device))
        return rows.flatten(0, 1)[:tokens]


@_v4_compressor(
    name="vllm/compress-indexer",
    path="DeepseekCompressor: save_partial_states, then compress_norm_rope_store_triton",
    requires="cache",
    ratios=4,
    widths=128,
    formats=("indexer-fp8", "indexer-fp8-ue8m0", *["indexer-mxfp4"] * _HAS_FP4),
    page_sizes=64,
)
class Indexer(_PagedState):
    pass


@_v4_compressor(
    name="vllm/compress-rocm",
    path="DeepseekCompressor, as on ROCm: Triton, in two stages for a prefill at ratio 128",
    simulated=_NOT_ON_ROCM,
    requires="cache",
    ratios=(4, 128),
    widths=512,
    formats="v4",
)
class Rocm(_PagedState):
    is_rocm = True


class _RingState(_Layer):
    """V4.1's state: one block for each request, which its builder makes a ring of."""

    module = _V41

    def size_state(self, max_requests: int, max_tokens: int, max_seq_len: int) -> tuple[int, int]:
        return max_requests, 1

    def schedule(self, chunks: list[tuple[int, int, int]], table: Tensor, slots: Tensor) -> None:
        table[: len(chunks), 0] = torch.tensor([len(table) - place for place, _, _ in chunks])


@_v41_compressor(
    name="vllm/compress-v41",
    path="DeepseekCompressor: fused_save_compress_norm, then rope_quant_insert",
    formats=("v4", "v4.1-whole", *["v4.1-fp4-whole"] * _HAS_FP4),
)
class V41(_RingState):
    def __call__(
        self,
        kv_gate: Tensor,
        positions: Tensor,
        requests: Tensor,
        cache: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        # At ratio 1 it knows padding by its slot.
        self.store_into(cache, requests.long() if slots is None else slots)
        with self.running():
            latent: Tensor = self.layer(kv_gate, positions)
            if cache is not None:
                self.layer.insert_cache(latent, positions, self.rotary)
        return latent


@_v41_compressor(
    name="vllm/compress-v41-rocm",
    path="DeepseekCompressor, as on ROCm: fused_save_compress_norm, which stores too",
    simulated=_NOT_ON_ROCM,
    requires="cache",
    formats="v4",
)
class V41Rocm(_RingState):
    is_rocm = True

    def __call__(self, kv_gate: Tensor, positions: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        self.store_into(cache, slots)
        with self.running(), mock.patch(f"{_V41_KERNELS}._JOIN_ROW_PTRS", False):
            latent: Tensor = self.layer(kv_gate, positions, self.rotary)
        return latent
