"""Declares controls and variants: the reference with a step replaced, or in other host code."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_dsv4.controls import declaring
from pytest_dsv4.controls.copies import lazy_copy
from pytest_dsv4.reference.attention import kernels

control = functools.partial(declaring.control, "attention")
variant = functools.partial(declaring.variant, "attention")


def replacing(step: str) -> Callable[[object], type]:
    """Turns a replacement for one step into a class target, which takes either cache."""

    def mutant(replacement: object) -> type:
        class Mutant:
            module = staticmethod(lazy_copy(kernels, {step: replacement}))

            def __call__(
                self,
                q: torch.Tensor,
                kv: torch.Tensor | None,
                indices: torch.Tensor,
                scale: float,
                lengths: torch.Tensor | None,
                sink: torch.Tensor | None,
                paged_kv: torch.Tensor | None,
            ) -> torch.Tensor:
                cache = paged_kv if kv is None else kv
                return self.module().attend(q, cache, indices, scale, lengths, sink)

        return Mutant

    return mutant
