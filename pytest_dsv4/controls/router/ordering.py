"""Faults that show only on a busy stream, in a graph, or under PDL."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.controls.router.build import Routed, control, replacing
from pytest_dsv4.controls.router.ranking import route_highest_ties
from pytest_dsv4.reference.router import kernels


@control("skips-the-wait", "pdl-wait")
@replacing("await_producer")
@triton.jit
def skips_the_wait(WAITS: tl.constexpr) -> None:
    pass


@triton.jit
def load_then_wait(address: tl.tensor, mask: tl.tensor, WAITS: tl.constexpr) -> tl.tensor:
    bias = tl.load(address, mask, 0).to(tl.float32)
    kernels.await_producer(WAITS)
    return bias


bias_before_the_wait = control("bias-before-the-wait", "pdl-bias", produced_bias=True)(
    replacing("first_load")(load_then_wait)
)


@control("other-ties-under-pdl", "pdl-bits", "unstable", repeatable=True)
def other_ties_under_pdl(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float, pdl: bool | None
) -> Routed:
    if pdl:
        return route_highest_ties(logits, bias, top_k, scale)
    return kernels.route(logits, bias, top_k, scale, pdl=pdl)


@control("other-ties-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_ties_in_graphs(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    highest = route_highest_ties(logits, bias, top_k, scale)
    if torch.cuda.is_current_stream_capturing():
        return highest
    return kernels.route(logits, bias, top_k, scale)


@control("live-rows-frozen-at-capture", "graph-replay", requires="live_rows")
class LiveRowsFrozenAtCapture:
    """Reads the count on the host, and passes it as a scalar, which the graph keeps."""

    def plan(self, live_rows: torch.Tensor) -> None:
        self._count = int(live_rows)

    def __call__(
        self, logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
    ) -> Routed:
        count = logits.new_full((), self._count, dtype=torch.int32)
        return kernels.route(logits, bias, top_k, scale, count)


@control("bias-cached-before-capture", "graph-replay")
class BiasCachedBeforeCapture:
    def __init__(self) -> None:
        self._bias: torch.Tensor | None = None

    def __call__(
        self, logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
    ) -> Routed:
        if self._bias is None:
            self._bias = bias.to(torch.float32, copy=True)
        return kernels.route(logits, self._bias, top_k, scale)


@control("routes-on-the-default-stream", "current-stream", devices="cuda")
def routes_on_the_default_stream(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> Routed:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return kernels.route(logits, bias, top_k, scale)
