"""vLLM's top-k kernels for the sparse indexer, called as its indexer layer calls them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.adapters.vllm.library import operator
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError

_WORKSPACE_BYTES = 2**20
_vllm_target = functools.partial(target, "topk", version=str(RELEASE))


def _launches(name: str, rows: int, dtype: torch.dtype) -> bool:
    """Whether the operator's own argument checks let an ordinary batch through."""
    if not torch.cuda.is_available():
        return False
    scores = torch.zeros(rows, 1024, dtype=dtype, device="cuda")
    lengths = torch.ones(rows, dtype=torch.int32, device="cuda")
    out = torch.empty(rows, 512, dtype=torch.int32, device="cuda")
    try:
        operator(name)(scores, lengths, out, _workspace(scores.device), 512, 1024)
    except (AdapterError, RuntimeError):  # if it is broken, its clauses will say how
        return False
    torch.cuda.synchronize()
    return True


def _dtypes(name: str) -> tuple[str, ...]:
    return ("float32", "bfloat16") if _launches(name, 1, torch.bfloat16) else ("float32",)


def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


class _WithWorkspace:
    operator_name: str

    def __init__(self, device: torch.device) -> None:
        self._operator = operator(self.operator_name)
        self._workspace = _workspace(device)

    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, k: int, max_seq_len: int
    ) -> None:
        self._operator(scores, lengths, out, self._workspace, k, max_seq_len)


@_vllm_target(
    name="vllm/persistent",
    path="torch.ops._C.persistent_topk",
    devices="cuda",
    dtypes=_dtypes("persistent_topk"),
)
class Persistent(_WithWorkspace):
    operator_name = "persistent_topk"


def _lacks_clusters() -> str | None:
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] not in (9, 10):
        return "vLLM uses this kernel only on SM9x and SM10x"
    return None


def _cooperative_limits() -> dict[str, object]:
    if reason := _lacks_clusters():
        return {"unavailable": reason}
    rows = (rows for rows in (128, 64) if _launches("cooperative_topk", rows, torch.float32))
    return {"max_rows": next(rows, 32), "dtypes": _dtypes("cooperative_topk")}


@_vllm_target(
    name="vllm/cooperative",
    path="torch.ops._C.cooperative_topk",
    devices="cuda",
    alignment=16,
    **_cooperative_limits(),
)
class Cooperative(_WithWorkspace):
    operator_name = "cooperative_topk"


@_vllm_target(
    name="vllm/per-row-decode",
    path="torch.ops._C.top_k_per_row_decode, next_n 1",
    devices="cuda",
    dtypes="float32",
)
def per_row_decode(scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
    operator("top_k_per_row_decode")(scores, 1, lengths, out, len(scores), *scores.stride(), k)


@_vllm_target(
    name="vllm/per-row-prefill",
    path="torch.ops._C.top_k_per_row_prefill",
    devices="cuda",
    dtypes="float32",
)
def per_row_prefill(
    scores: Tensor, lengths: Tensor, out: Tensor, k: int, row_starts: Tensor | None
) -> None:
    starts = torch.zeros_like(lengths) if row_starts is None else row_starts
    ends = starts + lengths
    operator("top_k_per_row_prefill")(scores, starts, ends, out, len(scores), *scores.stride(), k)


@functools.cache
def _torch_backend() -> Any:
    return locate("SparseIndexerTopk", "vllm.model_executor.layers.indexer_topk")("torch")


@_vllm_target(
    name="vllm/torch",
    path="SparseIndexerTopk('torch').forward",
    min_width=2048,  # its scores are max_model_len wide, and it asks torch for k of them
    unavailable=RELEASE.lacks("choice of top-k backend", "0.29.0"),
)
class Torch:
    def __init__(self) -> None:
        self._backend = _torch_backend()

    def __call__(self, scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
        # This backend never reads the bound, so the target does not claim to take one.
        self._backend.forward(scores, lengths, 1, out, k, scores.shape[1])
