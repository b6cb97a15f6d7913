"""Lets a CPU tensor past an engine's `assert tensor.is_cuda`, for the interpreter's sake."""

from __future__ import annotations

from torch import Tensor


class _OnGpu(Tensor):
    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return True


def as_if_on_gpu(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cuda else tensor.as_subclass(_OnGpu)
