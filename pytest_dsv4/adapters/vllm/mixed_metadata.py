"""vLLM's builders on batches that mix decodes with prefills.

What they make of a block table is slots, which are not judged, so they get one of zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, simulation
from pytest_dsv4.adapters.vllm.runner import INDEXER, Runner, default_builder
from pytest_dsv4.contracts.metadata.cases import BLOCK_SIZE, MAX_CONTEXT


def _mixed_target(
    where: tuple[str, str],
    read: Callable[[Any, Tensor], Tensor],
    sizes: dict[str, int],
    **keywords: object,
) -> type:
    """`read` takes what the builder returns and zeros for its tokens, and gives their lengths."""

    class Builder:
        def __init__(
            self,
            next_n: int,
            max_requests: int,
            max_tokens: int,
            compress_ratio: int,
            device: torch.device,
        ) -> None:
            config = simulation.config(next_n, max_requests, max_tokens, MAX_CONTEXT, False)
            classes = (locate(*where),)
            self._runner = Runner(classes, 90, config, BLOCK_SIZE, compress_ratio, device, **sizes)

        def plan(
            self,
            seq_lens: Tensor,
            query_start_loc: Tensor,
            query_start_loc_cpu: Tensor,
            num_tokens: int,
            max_query_len: int,
        ) -> None:
            starts = (query_start_loc, query_start_loc_cpu)
            self._built = self._runner.build(seq_lens, *starts, num_tokens, max_query_len)

        def __call__(self, seq_lens: Tensor, num_tokens: int) -> Tensor:
            return read(self._built, seq_lens.new_zeros(num_tokens))

    return default_builder(prefills=True, **keywords)(Builder)


def _key_ranges(built: Any, lengths: Tensor) -> Tensor:
    """A token in no chunk is never scored, so it sees nothing."""
    if built.decode is not None:
        lengths[: built.num_decode_tokens] = built.decode.seq_lens.flatten()
    for chunk in built.prefill.chunks if built.prefill else ():
        lengths[chunk.token_start : chunk.token_end] = chunk.cu_seqlen_ke - chunk.cu_seqlen_ks
    return lengths


def _listed_entries(built: Any, lengths: Tensor) -> Tensor:
    """A decode token has a count, and a prefill token only its list."""
    counts, lists = built.c128a_decode_topk_lens, built.c128a_prefill_topk_indices
    decodes = lengths[:0] if counts is None else counts
    return decodes if lists is None else torch.cat((decodes, (lists >= 0).sum(1).int()))


prefill_chunks = _mixed_target(
    ("DeepseekV32IndexerMetadataBuilder", INDEXER),
    _key_ranges,
    {"block_table_width": MAX_CONTEXT // BLOCK_SIZE},
    name="vllm/prefill-chunks",
    path="the indexer's metadata builder, and the key ranges of its prefill chunks",
    simulated="vLLM chose its path as SM90, and DeepGEMM's schedule was left empty",
    compress_ratios=(1, 2, 4),
    # Chunks are made anew in each step, and the runner pads only for a graph.
    capturable=False,
    token_padding=False,
    pad_length=None,
)

ratio_128 = _mixed_target(
    ("DeepseekV4FlashMLAMetadataBuilder", "vllm.models.deepseek_v4.sparse_mla"),
    _listed_entries,
    {},
    name="vllm/ratio-128",
    path="DeepseekV4FlashMLAMetadataBuilder, and the entries that it lists at ratio 128",
    simulated="vLLM chose its path as SM90",
    devices=("cpu", "cuda") if RELEASE.is_after("0.27.1") else "cuda",  # it used to pin memory
    compress_ratios=128,
)
