"""The call that saved tensors stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.router.cases import IndexType, RouterCase, Row, Step
from pytest_dsv4.contracts.router.limits import limits_of, required
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.core.validation import require

NEEDS = ("logits", "bias or hash_table")


def case_of(saved: Saved) -> Recorded:
    (rows, experts), target = saved.shape("logits", "rows experts"), saved.target
    logits, needed = saved.tensor("logits"), required(target) if target else set()
    saved.values.setdefault("bias", torch.zeros(experts))
    if "live_rows" in needed:
        saved.values.setdefault("live_rows", rows)
    live = saved.number("live_rows", int) if "live_rows" in saved else None
    vocabulary, listed = (
        saved.shape("hash_table", "tokens top_k") if "hash_table" in saved else (0, 6)
    )
    is_finite = logits.isfinite().all() and saved.tensor("bias").isfinite().all()
    like = RouterCase(
        rows,
        experts,
        saved.number("top_k", int, listed),
        (Step((Row("ramp" if is_finite else "nan"),), live=live),),
        saved.number("scale", float, 1.5),
        _dtype(logits),
        _dtype(saved.tensor("bias")),
        packed="packed" in saved or "packed" in needed,
        vocabulary=vocabulary,
        shared_experts=saved.number("shared_experts", int, 0),
    )
    if vocabulary:
        of_ids, of_table = _index_types(saved)
        like = replace(like, index_dtype=of_ids, table_dtype=of_table)
    case = saved.recorded(Recorded(like), rows, "logits", "token_ids")
    case.for_capture = ("logits",)
    if vocabulary:
        tokens = case.tensors["token_ids"][:live].long()
        require(((tokens >= 0) & (tokens < vocabulary)).all(), "a token id is outside hash_table")
        ids = case.tensors["hash_table"][tokens].sort().values
        are_experts = ((ids >= 0) & (ids < experts)).all() and ids.diff().all()
        require(are_experts, f"hash_table must list distinct experts below {experts}")
    return case


def cut(whole: Recorded, values: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    live = whole.steps[0].live
    counted = {} if live is None else {"live_rows": sum(row < live for row in rows)}
    return values | whole.taking(rows, whole.by_row) | counted


def _dtype(tensor: Tensor) -> Dtype:
    return "bfloat16" if tensor.dtype == torch.bfloat16 else "float32"


def _index_types(saved: Saved) -> tuple[IndexType, IndexType]:
    """As they were saved, if the target takes that."""
    saved_as: dict[torch.dtype, IndexType] = {torch.int32: "int32"}
    names = ("token_ids", "hash_table")
    of_ids, of_table = (saved_as.get(saved.tensor(name).dtype, "int64") for name in names)
    taken = limits_of(saved.target).index_types() if saved.target else []
    return taken[0] if taken and (of_ids, of_table) not in taken else (of_ids, of_table)
