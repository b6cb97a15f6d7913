"""The code that counts the compressed entries that each token sees."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.metadata import BACKEND, PAGE_SIZE, after_expansion, expanded

_KERNELS = f"{OPS}.dsv4.metadata_kernel"
_high_ratio_target = functools.partial(after_expansion, compress_ratios=(4, 128), prefills=True)
_low_ratio_target = functools.partial(
    after_expansion, compress_ratios=(1, 2), least_context=1, unavailable=SINCE_1_0_1
)


class _Compression:
    """The slots that these also work out, to write to and to read from, are not judged."""

    def __call__(
        self,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        num_tokens: int,
        compress_ratio: int,
    ) -> Tensor:
        contexts, _ = expanded(seq_lens, query_start_loc, query_start_loc_cpu, num_tokens)
        slots = torch.arange(len(contexts), device=contexts.device)
        return self.count(contexts, slots, compress_ratio)

    def count(self, contexts: Tensor, slots: Tensor, ratio: int) -> Tensor:
        raise NotImplementedError


@_high_ratio_target(
    name="sglang/compression", path="init_compression_metadata: the lengths for the indexer"
)
class HighRatios(_Compression):
    places = (2, 6)  # among its results, of ratios 4 and 128

    def count(self, contexts: Tensor, slots: Tensor, ratio: int) -> Tensor:
        pages = torch.zeros_like(contexts)[:, None]
        results: tuple[Tensor, ...] = locate("init_compression_metadata", _KERNELS)(
            contexts, contexts - 1, slots, pages, PAGE_SIZE, compute_page_indices=True
        )
        return results[self.places[ratio == 128]]


@_high_ratio_target(
    name="sglang/compression-clamped",
    path="init_compression_metadata: the lengths for attention",
    least_context=1,
)
class HighRatiosClamped(HighRatios):
    places = (3, 7)


@_low_ratio_target(
    name="sglang/low-ratio-small",
    path="build_low_ratio_metadata",
    hardened="metadata.many-requests",  # its caller stops at 384 tokens
)
class LowRatiosSmall(_Compression):
    def count(self, contexts: Tensor, slots: Tensor, ratio: int) -> Tensor:
        built = locate("build_low_ratio_metadata", _KERNELS)(contexts, slots, 512)
        counts: Tensor = built.c1_seq_lens if ratio == 1 else built.c2_seq_lens
        return counts


@_low_ratio_target(name="sglang/low-ratio", path="_low_ratio_compression_metadata", prefills=True)
class LowRatios(_Compression):
    def count(self, contexts: Tensor, slots: Tensor, ratio: int) -> Tensor:
        build = locate("_low_ratio_compression_metadata", BACKEND)
        counts: Tensor = build(ratio, contexts, slots)[1]
        return counts


@_low_ratio_target(
    name="sglang/low-ratio-rocm", path="attn_glue_hip.low_ratio_compression_metadata", prefills=True
)
class LowRatiosRocm(_Compression):
    def count(self, contexts: Tensor, slots: Tensor, ratio: int) -> Tensor:
        build = locate("low_ratio_compression_metadata", f"{OPS}.dsv4.attn_glue_hip")
        counts: Tensor = build(contexts, slots, (1, 2))[f"c{ratio}_topk_lengths_clamp1"]
        return counts


@_low_ratio_target(
    name="sglang/prefill-index-plan",
    path="v41_indexer.scoring.prefill_index_plan",
    least_context=0,
    prefills=True,
    # It takes the lengths from the host, and a row for each token of a request.
    capturable=False,
    token_padding=False,
)
def prefill_index_plan(
    seq_lens: Tensor,
    query_start_loc: Tensor,
    query_start_loc_cpu: Tensor,
    num_tokens: int,
    compress_ratio: int,
) -> Tensor:
    contexts, _ = expanded(seq_lens, query_start_loc, query_start_loc_cpu, num_tokens)
    inputs = SimpleNamespace(
        compress_ratio=compress_ratio,
        positions=contexts.long() - 1,
        seq_lens_cpu=seq_lens.tolist(),
        rows_per_request=query_start_loc_cpu.diff().tolist(),
        rows_per_request_device=query_start_loc.diff(),
    )
    plan = locate("prefill_index_plan", f"{LAYERS}.dsv4.v41_indexer.scoring")(inputs)
    # None says that no token sees anything.
    return torch.zeros_like(contexts) if plan is None else plan.compress_lens
