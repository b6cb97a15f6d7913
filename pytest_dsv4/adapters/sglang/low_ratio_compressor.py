"""SGLang's compressors for V4.1, through its attention backend's own methods."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS
from pytest_dsv4.adapters.sglang.compressor import compressor_target, cuda_compressor, state_pool
from pytest_dsv4.adapters.sglang.metadata import BACKEND

_MODULES = f"{LAYERS}.dsv4.dsv41_sparse"
_KERNELS = f"{OPS}.dsv4.low_ratio_compress"

_fused_compressor = functools.partial(cuda_compressor, latent=True, through_fp4=True)


class _LowRatio:
    """Place p is SGLang's request p + 1. A padding token has request, position and slot 0."""

    is_fused: bool

    def __init__(
        self,
        ratio: int,
        epsilon: float,
        next_n: int,
        max_requests: int,
        norm_weight: Tensor,
        cos_sin: Tensor,
        device: torch.device,
    ) -> None:
        build = locate("DeepseekV41Compressor", _MODULES)
        compressor = build(1, 512, ratio, epsilon, fused_compress=self.is_fused)
        compressor.norm.weight = torch.nn.Parameter(norm_weight, requires_grad=False)
        # It is given its projections, of which that of ratio 1 is in bf16.
        compressor.wkv, compressor.project_fused = torch.nn.Identity(), lambda projected: projected
        self.layer = SimpleNamespace(
            layer_id=0,
            compress_ratio=ratio,
            compressor=compressor,
            indexer=None,
            rope_head_dim=64,
            freqs_cis=torch.complex(*cos_sin.chunk(2, 1)),
        )
        state = state_pool(2, 512, next_n, max_requests + 1, device) if ratio == 2 else None
        layout = locate("KVLayout", f"{OPS}.dsv4.kv_layout").V4
        self.backend = object.__new__(locate("DeepseekV4AttnBackend", BACKEND))
        self.backend.is_dspark_draft, self.backend.speculative_num_draft_tokens = False, next_n
        self.backend.token_to_kv_pool = self.pool = SimpleNamespace(
            uniform_fp8=False,
            get_extra_key_layout=lambda layer: layout,
            get_attention_compress_states=lambda layer: state,
        )

    def batch(self, positions: Tensor, requests: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The requests and positions. A token's full slot is its entry's, times the ratio."""
        ratio, live = self.layer.compress_ratio, requests >= 0
        completes = (positions + 1) % ratio == 0
        full = (slots.clamp(min=0) * ratio + ratio - 1).where(completes, ratio) * live
        own, _ = locate("_low_ratio_compression_metadata", BACKEND)(
            ratio, positions * live + 1, full
        )
        core = SimpleNamespace(raw_out_loc=full, c1_out_loc=own, c2_out_loc=own)
        self.backend.forward_metadata = SimpleNamespace(core_metadata=core)
        return requests.long() + 1, positions * live


class _Fused(_LowRatio):
    is_fused = True

    def __call__(
        self,
        phase: str,
        kv_gate: Tensor,
        positions: Tensor,
        requests: Tensor,
        query_start_loc: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        pages = cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))
        self.pool.get_extra_key_buffer = lambda layer: pages
        self.pool.get_extra_key_page_size = lambda layer: cache.shape[1]
        modes = locate("ForwardMode", BACKEND)
        mode = {"decode": modes.DECODE, "verify": modes.TARGET_VERIFY}.get(phase, modes.EXTEND)
        batch = SimpleNamespace(
            forward_mode=mode,
            batch_size=len(requests) // self.backend.speculative_num_draft_tokens,
            extend_start_loc=query_start_loc[:-1],
            extend_seq_lens=query_start_loc.diff(),
        )
        latents: list[Tensor] = []

        def keeping_the_latent(name: str) -> Any:
            kernel = locate(name, _KERNELS)

            def call(*arguments: object, **options: object) -> Tensor:
                latents.append(kernel(*arguments, **options))
                return latents[-1]

            return call

        names = [f"{stem}_norm_rope_store" for stem in ("c1_decode", "c2_decode", "c2_prefill")]
        projected = kv_gate.bfloat16() if self.layer.compress_ratio == 1 else kv_gate
        with mock.patch.multiple(_KERNELS, **{name: keeping_the_latent(name) for name in names}):
            rows = self.batch(positions, requests, slots)
            self.backend._low_ratio_compress(self.layer, projected, *rows, batch)
        return latents[0]


@_fused_compressor(
    name="sglang/compress-c1", path="c1_decode_norm_rope_store", ratios=1, page_sizes=256
)
class Ratio1(_Fused):
    pass


@_fused_compressor(
    name="sglang/compress-c2",
    path="c2_decode_norm_rope_store and c2_prefill_norm_rope_store",
    ratios=2,
    page_sizes=128,
)
class Ratio2(_Fused):
    pass


@compressor_target(
    name="sglang/compress-torch",
    path="_low_ratio_compress_torch, as on gfx942, up to what it hands to the store",
    ratios=(2, 1),
    widths=512,
    through_fp4=True,
)
class Torch(_LowRatio):
    is_fused = False

    def __call__(self, kv: Tensor, gate: Tensor, positions: Tensor, requests: Tensor) -> Tensor:
        handed = {"cache_k": kv.bfloat16()}  # it hands nothing over for a batch of no tokens
        self.pool.set_extra_key_buffer_fused = lambda **arguments: handed.update(arguments)
        rows = self.batch(positions, requests, torch.ones_like(positions))
        projected = (kv, gate) if self.layer.compress_ratio == 2 else (kv.bfloat16(), None)
        with mock.patch(f"{_MODULES}._fused_dsv41_kernels", return_value=False):
            self.backend._low_ratio_compress_torch(self.layer, None, *rows, projected)
        return handed["cache_k"]
