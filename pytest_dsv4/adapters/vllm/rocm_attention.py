"""vLLM's sparse attention for ROCm. It is Triton, so other devices can run it too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.releases import installed
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.adapters.vllm.attention import default_attention

_OPS = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
_DIMS = {"head_dim": 512, "nope_head_dim": 448, "rope_head_dim": 64}
_FUSES_ROPE = RELEASE.is_after("0.30.0")
_RATIO_128_PAGE = 2
_NOT_ON_ROCM = "Triton did not compile it for an AMD GPU"


def _without_amd_hint(run: Callable[..., Any]) -> Callable[..., Any]:
    """Triton refuses `waves_per_eu` for any other GPU."""
    return lambda *args, waves_per_eu=0, **options: run(*args, **options)


@contextlib.contextmanager
def _running_as(gfx: int) -> Iterator[None]:
    """Has vLLM pick that GPU's kernels, and lets this device run them."""
    function = locate("JITFunction", "triton.runtime.jit")
    _ = locate("_ON_GFX942", _OPS), locate("_ON_GFX950", _OPS)
    with (
        mock.patch.multiple(_OPS, _ON_GFX942=gfx == 942, _ON_GFX950=gfx == 950),
        mock.patch.object(function, "run", _without_amd_hint(function.run)),
        mock.patch.object(torch.Tensor, "is_cpu", False),  # which it asserts
    ):
        yield


@default_attention(
    name="vllm/rocm-prefill",
    path="rocm_sparse_attn_prefill",
    simulated=_NOT_ON_ROCM,
    requires="lengths",
)
def prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor,
    sink: Tensor | None,
    out: Tensor,
) -> None:
    attend = locate("rocm_sparse_attn_prefill", _OPS)
    with _running_as(950):
        attend(q, kv[:, None], indices, lengths, scale, attn_sink=sink, output=out, **_DIMS)


class _Decode:
    gfx: int

    def options(self, extra_paged_kv: Tensor | None) -> dict[str, object]:
        return {}

    def __call__(
        self,
        q: Tensor,
        paged_kv: Tensor,
        indices: Tensor,
        scale: float,
        lengths: Tensor,
        sink: Tensor | None,
        extra_paged_kv: Tensor | None,
        extra_indices: Tensor | None,
        extra_lengths: Tensor | None,
        out: Tensor,
    ) -> None:
        pack = locate("build_ragged_indices_from_dense", _OPS)
        attend = locate("rocm_sparse_attn_decode", _OPS)
        options = self.options(extra_paged_kv)
        if _FUSES_ROPE:  # at position 0 it turns nothing
            cos_sin = (torch.arange(64, device=q.device) < 32).float()[None]
            positions = torch.zeros(len(q), dtype=torch.int64, device=q.device)
            options.update(inv_rope_positions=positions, inv_rope_cos_sin_cache=cos_sin)
        with _running_as(self.gfx):
            window = pack(indices, lengths)
            extra = (None, None) if extra_indices is None else pack(extra_indices, extra_lengths)
            attend(
                q,
                kv_cache=None if extra_paged_kv is None else extra_paged_kv[:, :, 0],
                swa_k_cache=paged_kv[:, :, 0],
                swa_only=extra_paged_kv is None,
                topk_indices=None,
                topk_lens=extra_lengths,
                swa_indices=indices,
                swa_lens=lengths,
                swa_ragged_indices=window[0],
                swa_ragged_indptr=window[1],
                topk_ragged_indices=extra[0],
                topk_ragged_indptr=extra[1],
                attn_sink=sink,
                scale=scale,
                output=out,
                **_DIMS,
                **options,
            )


def _old_triton() -> str | None:
    return installed("triton").lacks("tl.cat along an axis, which this kernel uses", "3.6.0")


@default_attention(
    name="vllm/rocm-decode-gfx942",
    path="rocm_sparse_attn_decode, as gfx942",
    simulated=f"{_NOT_ON_ROCM}, and the window's FP8 was e4m3, where gfx942's is FNUZ",
    requires=("lengths", "extra_lengths"),
    unavailable=_old_triton() if RELEASE.is_after("0.35.0") else None,
)
class Gfx942(_Decode):
    gfx = 942


@default_attention(
    name="vllm/rocm-decode-gfx950",
    path="rocm_sparse_attn_decode, as gfx950",
    simulated=_NOT_ON_ROCM,
    requires=("lengths", "extra_lengths"),
    unavailable=RELEASE.lacks("decode kernel for gfx950 alone", "0.27.1") or _old_triton(),
)
class Gfx950(_Decode):
    gfx = 950

    def options(self, extra_paged_kv: Tensor | None) -> dict[str, object]:
        """V4's layer trusts what its compressor wrote, and adapts its splits at ratio 128."""
        if extra_paged_kv is None:
            return {}
        adaptive = extra_paged_kv.shape[1] == _RATIO_128_PAGE
        return {"extra_cache_nan_free": True, "adaptive_splits": adaptive}
