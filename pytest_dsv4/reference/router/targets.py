"""The router and its launch, as targets."""

from __future__ import annotations

import torch

from pytest_dsv4.core.targets import target
from pytest_dsv4.reference.router import kernels

router = target(
    "router",
    name="reference/router",
    path="one fused Triton kernel",
    ties="lowest",
    repeatable=True,
    produced_bias=True,
)(kernels.route)


@target(
    "launch",
    name="reference/launch",
    path="the launch of reference/router",
    scorings=("sqrtsoftplus", "sigmoid"),
    pdl_from_sm90=True,
    sm103_exemption=True,
)
def launch(arch: int, logits: torch.Tensor, bias: torch.Tensor, top_k: int, scoring: str) -> None:
    kernels.route(logits, bias, top_k, 1.5, scoring=scoring, arch=arch)
