"""Declares controls and variants: the reference with a step replaced, or in other host code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch

from pytest_dsv4.controls import declaring
from pytest_dsv4.controls.copies import lazy_copy
from pytest_dsv4.reference.topk import kernels

control = functools.partial(declaring.control, "topk")
variant = functools.partial(declaring.variant, "topk")


def mutant(steps: Mapping[str, object], persistent: bool = False) -> type:
    """One of the reference's kernels with `steps` replaced, as a class target."""

    class Mutant:
        module = staticmethod(lazy_copy(kernels, steps))

        def __init__(self, device: torch.device) -> None:
            module = self.module()
            self._select = module.Persistent(device) if persistent else module.select_per_row

        def __call__(
            self,
            scores: torch.Tensor,
            lengths: torch.Tensor,
            out: torch.Tensor,
            max_seq_len: int,
            row_starts: torch.Tensor | None,
            page_table: torch.Tensor | None,
            page_size: int | None,
        ) -> None:
            self._select(scores, lengths, out, max_seq_len, row_starts, page_table, page_size)

    return Mutant


def replacing(step: str, persistent: bool = False) -> Callable[[object], type]:
    """Turns a replacement for one step into a class target."""
    return lambda replacement: mutant({step: replacement}, persistent)
