"""Makes one of vLLM's metadata builders and gives it batches, as the model runner does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, simulation
from pytest_dsv4.core.declaring import target

INDEXER = "vllm.v1.attention.backends.mla.indexer"

default_builder = functools.partial(
    target,
    "metadata",
    version=str(RELEASE),
    serves="default",
    hardened="metadata.only-padding",  # an idle rank runs one request, as long as its query
)


class Runner:
    """One builder, on a simulated architecture. `sizes` go to its constructor."""

    def __init__(
        self,
        classes: tuple[Any, ...],
        sm: int,
        config: Any,
        block_size: int,
        ratio: int,
        device: torch.device,
        **sizes: int,
    ) -> None:
        """`classes` are the builder's, then any others that must see the architecture."""
        self._classes, self._sm = classes, sm
        spec = locate("MLAAttentionSpec", "vllm.v1.kv_cache_interface")
        fields = {field.name for field in dataclasses.fields(spec)}
        compression = {
            "tokens_per_state" if "tokens_per_state" in fields else "compress_ratio": ratio
        }
        cache = spec(
            block_size=block_size, num_kv_heads=1, head_size=132, dtype=torch.uint8, **compression
        )
        with self.simulated():
            self.builder = classes[0](cache, ["layer"], config, device, **sizes)
        self._blocks = config.model_config.max_model_len // block_size
        most = config.scheduler_config.max_num_batched_tokens
        self._positions = torch.zeros(most, dtype=torch.int64, device=device)
        self._slots = torch.zeros_like(self._positions)

    def simulated(self) -> contextlib.AbstractContextManager[None]:
        return simulation.as_architecture(self._sm, *self._classes)

    def build(
        self,
        seq_lens: Tensor,
        query_start_loc: Tensor,
        query_start_loc_cpu: Tensor,
        num_tokens: int,
        max_query_len: int,
        block_table: Tensor | None = None,
    ) -> Any:
        lengths = seq_lens.cpu()
        longest = max(lengths.tolist(), default=0)
        if block_table is None:
            block_table = seq_lens.new_zeros(len(seq_lens), self._blocks)
        self._place_tokens(seq_lens, query_start_loc)
        common = locate("CommonAttentionMetadata", "vllm.v1.attention.backend")(
            query_start_loc=query_start_loc,
            query_start_loc_cpu=query_start_loc_cpu,
            seq_lens=seq_lens,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(seq_lens),
            num_actual_tokens=num_tokens,
            max_query_len=max_query_len,
            max_seq_len=longest,
            block_table_tensor=block_table,
            slot_mapping=self._slots[:num_tokens],
            positions=self._positions[:num_tokens],
        )
        with self.simulated():
            return self.builder.build(0, common)

    def _place_tokens(self, seq_lens: Tensor, starts: Tensor) -> None:
        """A padding token has slot -1, and the position that an earlier step left."""
        offsets = (seq_lens - starts[1:]).repeat_interleave(starts.diff())
        live = len(offsets)
        self._positions[:live] = offsets + torch.arange(live, device=offsets.device)
        self._slots.fill_(-1)[:live] = 0
