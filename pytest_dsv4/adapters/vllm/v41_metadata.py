"""V4.1's own subclasses of the indexer's builder, and the kernel that one of them adds.

Their modules bring in the model and CuTe DSL, so nothing here is found out by asking them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.adapters.vllm.builder import Engine, Path, path_target
from pytest_dsv4.adapters.vllm.runner import default_builder
from pytest_dsv4.core.records import DecodeMetadata

_HOPPER = "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer_metadata"
_CANDIDATES = "vllm.models.deepseek_v41.nvidia.ops.candidate_indexer"
_SPARSE = "vllm.v1.attention.backends.mla.sparse_indexer"

_V41 = {"compress_ratios": (1, 2), "varlen_graphs": True}
# At the other depths they are on the base class's native path.
_ON_SM90 = Path(
    "flattened", 90, True, False, {**_V41, "next_n": (3, 5, 6, 7, 8), "block_sizes": 64}
)
_ON_SM100 = Path("sm100", 100, None, False, {**_V41, "block_sizes": 128})
_NO_CANDIDATES = RELEASE.lacks("candidate indexer for SM90", "0.34.0") or only_on(9)


def _engine(path: Path, name: str, module: str) -> Engine:
    def classes(block_size: int) -> tuple[Any, Any]:
        backend = locate(name, module)
        return backend.get_builder_cls(), backend

    return Engine(path, classes)


def _sparse_rows(built: Any) -> DecodeMetadata:
    return DecodeMetadata(built.sparse_decode.row_ke, built.sparse_decode.block_table)


def _candidate_plan(built: Any) -> DecodeMetadata:
    """Its kernels look a row's blocks up by its request. One outside the table has blocks of -1."""
    table, requests = built.candidate.block_table, built.candidate.row_indices
    inside = requests.clamp(0, len(table) - 1)
    blocks = table[inside].masked_fill((inside != requests)[:, None], -1)
    return DecodeMetadata(built.candidate.row_lens, blocks)


hopper = path_target(
    _engine(_ON_SM90, "HopperIndexerBackend", _HOPPER),
    name="vllm/hopper-builder",
    path="HopperIndexerMetadataBuilder",
    unavailable=RELEASE.lacks("builder of its own for SM90", "0.34.0"),
)

candidates = path_target(
    _engine(_ON_SM90, "CandidateIndexerBackend", _CANDIDATES),
    _candidate_plan,
    name="vllm/candidate-builder",
    path="CandidateIndexerMetadataBuilder, and the rows of its plan",
    devices="cuda",
    unavailable=_NO_CANDIDATES,
)

sparse = path_target(
    _engine(_ON_SM100, "DeepseekV41SparseIndexerBackend", _SPARSE),
    _sparse_rows,
    name="vllm/sm100-sparse",
    path="DeepseekV41SparseIndexerMetadataBuilder, and its decode rows",
    unavailable=RELEASE.lacks("builder for sparse logits", "0.30.0"),
)


@default_builder(
    name="vllm/candidate-rows",
    path="candidate_indexer._candidate_rows",
    devices="cuda",
    compress_ratios=(1, 2),
    prefills=True,
    unavailable=_NO_CANDIDATES,
)
class CandidateRows:
    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self._lengths = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self._requests = torch.zeros_like(self._lengths)

    def __call__(
        self, seq_lens: Tensor, query_start_loc: Tensor, num_tokens: int, compress_ratio: int
    ) -> Tensor:
        lengths, requests = self._lengths[:num_tokens], self._requests[:num_tokens]
        if num_tokens:  # as its builder checks
            fill = locate("_candidate_rows", _CANDIDATES)
            fill(query_start_loc, seq_lens, lengths, requests, compress_ratio)
        return lengths
