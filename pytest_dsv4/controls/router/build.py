"""Declares controls and variants: the reference with a step replaced, or in other host code."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_dsv4.controls import declaring
from pytest_dsv4.controls.copies import lazy_copy
from pytest_dsv4.reference.router import kernels

control = functools.partial(declaring.control, "router")
variant = functools.partial(declaring.variant, "router")

Routed = tuple[torch.Tensor, torch.Tensor]


def replacing(step: str) -> Callable[[object], type]:
    """Turns a replacement for one step into a class target."""

    def mutant(replacement: object) -> type:
        class Mutant:
            module = staticmethod(lazy_copy(kernels, {step: replacement}))

            def __call__(
                self,
                logits: torch.Tensor,
                bias: torch.Tensor,
                top_k: int,
                scale: float,
                live_rows: torch.Tensor | None,
                packed: torch.Tensor | None,
                pdl: bool | None,
            ) -> Routed:
                return self.module().route(logits, bias, top_k, scale, live_rows, packed, pdl)

        return Mutant

    return mutant
