"""vLLM's top-k kernels for the sparse indexer, called as its indexer layer calls them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.candidate_blocks import BLOCK, PICKER, key_ends, keys_of, other_picks
from pytest_dsv4.adapters.fake_cuda import as_if_on_gpu
from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.adapters.vllm.library import operator
from pytest_dsv4.contracts.topk.cases import WORKSPACE_BYTES
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError

_BACKENDS = "vllm.model_executor.layers.indexer_topk"
_CANDIDATES = "vllm.model_executor.kernels.attention.dsa.candidate_blocks"
_DECODE_TOPK = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.topk"
_FILL = "_" * (not RELEASE.is_after("0.33.0")) + "fill_short_context_topk_indices"
_MASKING = {"mask_out_of_range": True} if RELEASE.is_after("0.34.0") else {}

_vllm_target = functools.partial(target, "topk", version=str(RELEASE))
_default = functools.partial(_vllm_target, serves="default", devices="cuda")


def _launches(name: str, rows: int, dtype: torch.dtype) -> bool:
    """Whether the operator's own argument checks let an ordinary batch through."""
    if not torch.cuda.is_available():
        return False
    scores = torch.zeros(rows, 1024, dtype=dtype, device="cuda")
    lengths = torch.ones(rows, dtype=torch.int32, device="cuda")
    out = torch.empty(rows, 512, dtype=torch.int32, device="cuda")
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    try:
        operator(name)(scores, lengths, out, workspace, 512, 1024)
    except (AdapterError, RuntimeError):  # if it is broken, its clauses will say how
        return False
    torch.cuda.synchronize()
    return True


def _dtypes(name: str) -> tuple[str, ...]:
    return ("float32", "bfloat16") if _launches(name, 1, torch.bfloat16) else ("float32",)


@_default(
    name="vllm/persistent",
    path="torch.ops._C.persistent_topk",
    dtypes=_dtypes("persistent_topk"),
)
class Persistent:
    def __call__(
        self,
        scores: Tensor,
        lengths: Tensor,
        out: Tensor,
        workspace: Tensor,
        k: int,
        max_seq_len: int,
    ) -> None:
        operator("persistent_topk")(scores, lengths, out, workspace, k, max_seq_len)


def _cooperative_limits() -> dict[str, object]:
    if reason := only_on(9, 10):
        return {"unavailable": reason}
    rows = (rows for rows in (128, 64) if _launches("cooperative_topk", rows, torch.float32))
    return {"max_rows": next(rows, 32), "dtypes": _dtypes("cooperative_topk")}


@_default(
    name="vllm/cooperative",
    path="torch.ops._C.cooperative_topk",
    alignment=16,
    **_cooperative_limits(),
)
class Cooperative:
    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, workspace: Tensor, k: int
    ) -> None:
        # vLLM documents the bound as unused, so the target does not claim to take one.
        operator("cooperative_topk")(scores, lengths, out, workspace, k, scores.shape[1])


@_default(name="vllm/per-row-decode", path="torch.ops._C.top_k_per_row_decode", dtypes="float32")
def per_row_decode(
    scores: Tensor, lengths: Tensor, out: Tensor, k: int, next_n: int | None = None
) -> None:
    grouped = lengths if next_n else lengths[:, None]  # vLLM's are always 2-D
    select = operator("top_k_per_row_decode")
    select(scores, next_n or 1, grouped, out, len(scores), *scores.stride(), k)


@_default(name="vllm/per-row-prefill", path="torch.ops._C.top_k_per_row_prefill", dtypes="float32")
def per_row_prefill(
    scores: Tensor, lengths: Tensor, out: Tensor, k: int, row_starts: Tensor | None
) -> None:
    starts = torch.zeros_like(lengths) if row_starts is None else row_starts
    ends = starts + lengths
    operator("top_k_per_row_prefill")(scores, starts, ends, out, len(scores), *scores.stride(), k)


@_default(
    name="vllm/deep-select",
    path="indexer_topk.deep_select_topk, as dense prefill calls it",
    alignment=1024,  # it asserts this
    hardened="topk.masked-scores",  # on SM100 the candidates are gathered, not masked
    unavailable=RELEASE.lacks("DeepSelect", "0.29.0") or only_on(10),
)
def deep_select(scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
    locate("deep_select_topk", _BACKENDS)(scores, k, end=lengths, output_idx=out, **_MASKING)


@_default(
    name="vllm/short-context",
    path="fill_short_context_topk_indices, at ratio 4",
    devices=("cpu", "cuda"),
    long_rows=False,  # it stands in for scoring and top-k when no row is longer than k
)
def short_context(lengths: Tensor, out: Tensor, k: int) -> None:
    # Four positions see each number of entries, and the rows take them in turn.
    places = torch.arange(len(lengths), device=lengths.device) % 4
    positions = lengths.long() * 4 - 1 + places
    locate(_FILL, "vllm.models.deepseek_v4.attention")[(len(out),)](
        out, positions, TOP_K=k, COMPRESS_RATIO=4, PADDED_TOP_K=k, num_warps=8
    )


@_default(
    name="vllm/block-picker",
    path="candidate_blocks.select_candidate_blocks, with each score as a block",
    devices=("cpu", "cuda"),
    unavailable=RELEASE.lacks("picker of candidate blocks", "0.29.0"),
    **PICKER,
)
def block_picker(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None) -> Tensor:
    ends = lengths if row_starts is None else row_starts + lengths
    starts = None if row_starts is None else row_starts * BLOCK
    keys, picks = as_if_on_gpu(keys_of(scores, ends)), lengths.new_empty(len(scores), k + 1)
    select = locate("select_candidate_blocks", _CANDIDATES)
    select(keys, starts, key_ends(scores, ends), k + 1, BLOCK, picks)
    return other_picks(picks, lengths, k)


@_vllm_target(
    name="vllm/decode-topk",
    path="specialized_decode.ampere.topk.decode_topk, on dense scores",
    serves="fallback",
    devices="cuda",
    dtypes="float32",
    alignment=16,  # it asserts this
    ties="lowest",
    repeatable=True,
    unavailable=RELEASE.lacks("top-k kernel in CuTe DSL for SM80 and SM90", "0.34.0")
    or only_on(8, 9),
)
def decode_topk(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    locate("decode_topk", _DECODE_TOPK)(scores, lengths, out)


@functools.cache
def _torch_backend() -> Any:
    return locate("SparseIndexerTopk", _BACKENDS)("torch")


@_vllm_target(
    name="vllm/torch",
    path="SparseIndexerTopk('torch').forward",
    serves="fallback",
    min_width=2048,  # its scores are max_model_len wide, and it asks torch for k of them
    unavailable=RELEASE.lacks("choice of top-k backend", "0.29.0"),
)
class Torch:
    def __init__(self) -> None:
        self._backend = _torch_backend()

    def __call__(self, scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
        # This backend never reads the bound, so the target does not claim to take one.
        self._backend.forward(scores, lengths, 1, out, k, scores.shape[1])
