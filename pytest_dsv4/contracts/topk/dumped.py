"""The call that saved tensors stand for."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.contracts.topk.cases import Row, TopkCase
from pytest_dsv4.contracts.topk.limits import limits_of
from pytest_dsv4.core.validation import require

NEEDS = ("scores", "lengths", "k or out")


def case_of(saved: Saved) -> Recorded:
    (rows, width), scores = saved.shape("scores", "rows width"), saved.tensor("scores")
    lengths, target = saved.integers("lengths", rows), saved.target
    dtype: Dtype = "bfloat16" if scores.dtype == torch.bfloat16 else "float32"
    k = saved.number("k", int, None if "k" in saved else saved.shape("out", "rows k")[1])
    longest, shortest = max(lengths.tolist(), default=0), min(lengths.tolist(), default=0)
    stride = width if longest > width else max(width, scores.stride(-2))
    requires = target.keywords.requires if target else ()
    if target and longest <= width:
        limits = limits_of(target)
        stride = width if limits.contiguous else round_up(stride, limits.granule(dtype))
    if "row_starts" in requires:
        saved.values.setdefault("row_starts", 0 * lengths)
    # Two rows with the hazards of all, for the target's limits to be held to.
    hazards = (Row(longest, "nan" if scores.isnan().any() else "spread"), Row(shortest))
    groups = saved.tensor("lengths").shape[1:]
    is_grouped = target and "next_n" in target.features and (groups or "next_n" in requires)
    like = TopkCase(
        k,
        width,
        stride,
        saved.number("max_seq_len", int, width),
        (hazards[:rows],),
        dtype,
        "inf" if scores.isinf().any() else "large",
        windows="row_starts" in saved,
        page_size=saved.number("page_size", int) if "page_table" in saved else 0,
        batch=rows,
        next_n=groups.numel() if is_grouped else 0,
    )
    counts = lengths.clamp(0, min(stride, like.max_seq_len))
    if like.windows:
        starts = saved.integers("row_starts", rows)
        inside = (starts >= 0) & (starts + counts <= width)
        require(inside.all(), "row_starts and lengths put a row outside scores")
    case = Recorded(like)
    if like.page_size:
        case = Recorded(like, pages=_check_pages(saved, -(-counts // like.page_size)))
    return saved.recorded(case, rows, "scores", "lengths", "row_starts", "page_table")


def _check_pages(saved: Saved, needed: Tensor) -> int:
    """The oracle finds a position from its slot, so an unused entry must repeat no used one."""
    _, width = saved.shape("page_table", "rows pages")
    table = saved.integers("page_table", len(needed) * width).view(-1, width)
    used = torch.arange(width) < needed[:, None]
    require((needed <= width).all() and (table[used] >= 0).all(), "page_table lacks a row's page")
    table = table.where(used, table.max() + 1 + torch.arange(width))
    require(table.sort().values.diff().all(), "a row of page_table names a page twice")
    saved.values["page_table"] = table
    return width
