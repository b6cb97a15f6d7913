"""FlashInfer's fused top-k transforms, and `top_k_varlen`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.flashinfer import RELEASE
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.core.declaring import target

_RAGGED = ("top_k_ragged_transform", "flashinfer.topk")
_PAGED = ("top_k_page_table_transform", "flashinfer.topk")
_flashinfer_target = functools.partial(
    target, "topk", version=str(RELEASE), devices="cuda", serves="other-model"
)

# `tie_break` promises the set and `deterministic` the order.
_STRICT = {"deterministic": True, "tie_break": 1, "dsa_graph_safe": True}
_RAGGED_FEATURES = ("row_starts",) if RELEASE.is_after("0.6.9") else ()
_HAS_PAGE_SIZE = RELEASE.is_after("0.6.17")


class _Ragged:
    options: tuple[tuple[str, object], ...] = ()

    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, k: int, row_starts: Tensor | None
    ) -> None:
        options = dict(self.options, **({} if row_starts is None else {"row_starts": row_starts}))
        out.copy_(locate(*_RAGGED)(scores, torch.zeros_like(lengths), lengths, k, **options))


@_flashinfer_target(
    name="flashinfer/ragged",
    path="top_k_ragged_transform",
    contiguous=True,
    features=_RAGGED_FEATURES,
)
class Ragged(_Ragged):
    pass


@_flashinfer_target(
    name="flashinfer/ragged-deterministic",
    path="top_k_ragged_transform with deterministic, tie_break=SMALL and dsa_graph_safe",
    contiguous=True,
    features=_RAGGED_FEATURES,
    ties="lowest",
    repeatable=True,
    unavailable=RELEASE.lacks("tie_break", "0.6.9"),
)
class RaggedDeterministic(_Ragged):
    options = tuple(_STRICT.items())


@_flashinfer_target(
    name="flashinfer/page-table",
    path="top_k_page_table_transform",
    serves="fallback",
    requires="page_table",
    features=("row_starts",) if _HAS_PAGE_SIZE else (),
    page_sizes=None if _HAS_PAGE_SIZE else 1,
    contiguous=not _HAS_PAGE_SIZE,  # rows with padding came with page sizes
)
def page_table_transform(
    scores: Tensor,
    lengths: Tensor,
    out: Tensor,
    k: int,
    row_starts: Tensor | None,
    page_table: Tensor,
    page_size: int,
) -> None:
    options: dict[str, object] = {"page_size": page_size} if _HAS_PAGE_SIZE else {}
    if row_starts is not None:
        options.update(row_starts=row_starts, page_table_row_starts=torch.zeros_like(row_starts))
    out.copy_(locate(*_PAGED)(scores, page_table, lengths, k, **options))


@_flashinfer_target(
    name="flashinfer/varlen",
    path="top_k_varlen, with the backend that it chooses",
    contiguous=True,
    unavailable=RELEASE.lacks("top_k_varlen", "0.6.17"),
)
def varlen(scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
    locate("top_k_varlen", "flashinfer")(scores, lengths, k, out_indices=out)
