"""Which CPU tensors stand for device memory, and so which operators a real capture would refuse."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .errors import Unsupported

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PUTS = ("index_put", "_index_put_impl", "_unsafe_index_put")


class Placement:
    """A tensor that is neither an input, nor made from one, nor a constant, may be anywhere."""

    def __init__(self, on_device: Iterable[torch.Tensor]) -> None:
        self._device = set(map(address, on_device))
        self._constants: dict[int, torch.Tensor] = {}
        """Made from Python values during the capture, and so on the host."""

    def note_on_device(self, tree: object) -> None:
        self._device.update(map(address, tensors_in(tree)))

    def note_constant(self, tensor: torch.Tensor) -> None:
        self._constants[address(tensor)] = tensor

    def on_device(self, tree: object) -> bool:
        return any(t.numel() and address(t) in self._device for t in tensors_in(tree))

    def forbid_host_read(self, what: str, arguments: object) -> None:
        if self.on_device(arguments):
            raise RuntimeError(f"{what} reads a device value on the host, which capture forbids")

    def expect_capturable(self, operator: Any, args: Any, kwargs: Any) -> None:
        name = operator.overloadpacket.__name__.removesuffix("_")
        if not self.on_device((args, kwargs)):
            return
        constants = [t for t in tensors_in((args, kwargs)) if self._is_constant(t)]
        if name in _PUTS and any(map(_is_mask, args[1])):
            waits = not self._is_masked_fill(*args[1:], **kwargs)
        else:
            waits = self._needs_the_host(name, operator, args, kwargs)
            # Arithmetic takes a scalar of the host's as an argument. The rest copy it.
            if constants and (name in (*_PUTS, "copy", "where") or any(t.dim() for t in constants)):
                raise RuntimeError(f"{operator} copies from the host, which capture forbids")
        if waits:
            self.forbid_host_read(str(operator), (args, kwargs))

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.numel()) and address(tensor) in self._constants

    def _needs_the_host(self, name: str, operator: Any, args: Any, kwargs: Any) -> bool:
        """Whether a value, or the size of a result, has to come back from the device."""
        if name == "index":
            return any(map(_is_mask, args[1]))
        if name == "repeat_interleave":
            return kwargs.get("output_size") is None
        if name in ("masked_fill", "index_fill"):
            return self.on_device(args[-1])
        if name == "histc":  # with no range, it takes the data's
            return not any(args[2:])
        return not _WAITING_TAGS.isdisjoint(operator.tags)

    def _is_masked_fill(
        self, indices: Any, value: torch.Tensor, accumulate: bool = False, *_: object, **__: object
    ) -> bool:
        """One mask and a scalar of the host's. Anything else counts the mask's elements first."""
        one_mask = sum(index is not None for index in indices) == 1
        if not one_mask or accumulate or value.numel() != 1 or self.on_device(value):
            return False
        if not self._is_constant(value):
            raise Unsupported(
                "a capture refuses `x[mask] = value` if the value is on the GPU, "
                "and a CPU cannot tell where this one would be"
            )
        return True


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
