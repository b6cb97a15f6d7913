"""The tensors of a script: small whole numbers as literals, and the rest in a file beside it."""

from __future__ import annotations

import io

import torch

from pytest_dsv4.core.targets import Device
from pytest_dsv4.harness.run.bits import as_integers
from pytest_dsv4.scripts.source import NotPlain

MAX_BYTES = 2**26
_MOST_IN_A_LITERAL = 16


class TensorFile:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.saved: dict[str, torch.Tensor] = {}
        self._values: dict[str, torch.Tensor] = {}

    def value(self, name: str, tensor: torch.Tensor, on_host: bool = False) -> str:
        """An expression for its values, which the script leaves as they are."""
        if literal := self.literal(tensor, on_host):
            return literal
        for expression, earlier in self._values.items():
            if earlier.dtype == tensor.dtype and as_integers(earlier).equal(as_integers(tensor)):
                return expression
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self._values[expression := self.keep(name, copy, on_host)] = copy
        return expression

    def keep(self, name: str, tensor: torch.Tensor, on_host: bool = False) -> str:
        """A view is saved with its strides, and with the memory around it."""
        key = f"{name} {len(self.saved)}" if name in self.saved else name
        self.saved[key] = tensor
        if sum(each.untyped_storage().nbytes() for each in self.saved.values()) > MAX_BYTES:
            raise NotPlain
        return f"saved[{key!r}]" + ".cpu()" * on_host

    def literal(self, tensor: torch.Tensor, on_host: bool = False) -> str | None:
        """Not for floats: what lies around them is part of the case."""
        on_gpu = self.device != "cpu" and not on_host
        about = f"dtype={tensor.dtype}" + f", device={self.device!r}" * on_gpu
        if tensor.is_floating_point() or not tensor.is_contiguous():
            return None
        if not tensor.numel():
            return f"torch.empty({tuple(tensor.shape)}, {about})"
        if tensor.numel() <= _MOST_IN_A_LITERAL:
            return f"torch.tensor({tensor.tolist()}, {about})"
        if tensor.min() == tensor.max():
            return f"torch.full({tuple(tensor.shape)}, {tensor.max().item()}, {about})"
        return None

    def content(self) -> bytes:
        torch.save(self.saved, file := io.BytesIO())
        return file.getvalue() if self.saved else b""
