"""Faults in which rows are routed, where they are read, and what is written."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.router.build import Routed, control, replacing
from pytest_dsv4.reference.router import kernels


@control("one-row-too-many-is-live", "padded-rows")
@replacing("is_live")
@triton.jit
def one_row_too_many_is_live(row: tl.tensor, rows: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    return kernels.is_live(row - 1, rows - 1, live_rows)


@control("padding-multiplied-away", "padded-rows")
def padding_multiplied_away(
    logits: torch.Tensor,
    bias: torch.Tensor,
    top_k: int,
    scale: float,
    live_rows: torch.Tensor | None,
) -> Routed:
    """Routes every row, and multiplies by a mask, which leaves NaN as it is."""
    weights, ids = kernels.route(logits, bias, top_k, scale)
    if live_rows is None:
        return weights, ids
    live = torch.arange(len(logits), device=logits.device)[:, None] < live_rows
    return weights * live, ids.where(live, -1)


@control("routes-32-rows", "many-rows")
@replacing("is_live")
@triton.jit
def routes_32_rows(row: tl.tensor, rows: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    return kernels.is_live(row, tl.minimum(rows, 32), live_rows)


@control("reshapes-no-rows", "no-rows", "exception")
def reshapes_no_rows(logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float) -> Routed:
    return kernels.route(logits.view(len(logits), -1), bias, top_k, scale)


@control("assumes-dense-logits", "strides")
def assumes_dense_logits(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    return kernels.route(logits.as_strided(logits.shape, (len(bias), 1)), bias, top_k, scale)


@control("assumes-dense-bias", "strides")
def assumes_dense_bias(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    return kernels.route(logits, bias.as_strided(bias.shape, (1,)), top_k, scale)


@control("assumes-dense-packed", "strides", "stray-write")
def assumes_dense_packed(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float, packed: torch.Tensor | None
) -> Routed:
    dense = None if packed is None else packed.as_strided(packed.shape, (top_k, 1))
    return kernels.route(logits, bias, top_k, scale, packed=dense)


@control("scores-in-place", "leaves-inputs", "stray-write")
def scores_in_place(logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float) -> Routed:
    routed = kernels.route(logits, bias, top_k, scale)
    logits.copy_(torch.nn.functional.softplus(logits).sqrt())
    return routed


@control("returns-recycled-memory", "reused-buffers")
class ReturnsRecycledMemory:
    """Launches only once, and after that returns memory that held the first result."""

    def __init__(self) -> None:
        self._routed: Routed | None = None

    def __call__(
        self, logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
    ) -> Routed:
        self._routed = self._routed or kernels.route(logits, bias, top_k, scale)
        return self._routed
