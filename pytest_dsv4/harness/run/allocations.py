"""Poisons and guards the memory that a target asks torch for, from Python or from native code."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.cpu.bounds import calling_line
from pytest_dsv4.harness.cpu.modes import ALLOCATORS, OperatorMode
from pytest_dsv4.harness.run.bits import first_true, own_storage

_GUARD = 2**14  # bytes. As a multiple of 512 it keeps the allocator's alignment.
_OWN_KEYS = ("cpu", "cuda", "xpu", "hpu", "mps", "mtia")  # other devices share one dispatch key
_UNSET = ALLOCATORS | {"empty_permuted"}
_SET = {form.format(n) for n in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}


@dataclass(frozen=True)
class _Block:
    whole: Tensor
    what: str
    given: weakref.ref[torch.UntypedStorage]

    @property
    def guards(self) -> Tensor:
        return self.whole.as_strided((2, _GUARD), (len(self.whole) - _GUARD, 1))


class Allocations(OperatorMode):
    """Enter it around each call of the target. In a graph, each replay poisons afresh."""

    def __init__(self, poison: int, device: torch.device, slack: int = 0) -> None:
        """`slack` is the bytes past an end that may be read."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._poison, self._device, self._slack = poison, device, slack
        self._blocks: dict[int, _Block] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace != "aten":
            return self._inside(operator, args, kwargs)
        if name == "resize_" and not args[0].untyped_storage().resizable():
            old = args[0]
            old.set_(old.untyped_storage().clone(), old.storage_offset(), old.shape, old.stride())
        made = operator(*args, **kwargs)
        allocates = (name in _UNSET or name in _SET) and "out" not in kwargs
        return self._guarded(made, name) if allocates and self._is_plain(made) else made

    @contextlib.contextmanager
    def captured(self) -> Iterator[Callable[[], None]]:
        """Call what it yields at each replay. Until the first, a graph's guards hold nothing."""
        eager, self._blocks = self._blocks, {}
        in_graph = self._blocks
        try:
            yield lambda: eager.update(in_graph)
        finally:
            self._blocks = eager

    def check(self) -> None:
        if not (blocks := list(self._blocks.values())):
            return
        written = torch.stack([block.guards for block in blocks]) != self._poison
        if written.any():
            number, at = divmod(first_true(written), 2 * _GUARD)
            place = f"{_GUARD - at} before the start" if at < _GUARD else ""
            place = place or f"{at - _GUARD + 1} past the end"
            seen = f"wrote byte {place} of {blocks[number].what}"
            raise Violation("stray-write", seen, "writes-own-memory")
        for block in blocks:
            if block.given() is None:  # the target has let it go
                del self._blocks[id(block.whole)]

    def _inside(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """An engine's own operator allocates too, which a plain call would hide from this mode."""
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        is_here = any(tensor.device.type == self._device.type for tensor in tensors)
        name = "PrivateUse1" if self._device.type not in _OWN_KEYS else self._device.type.upper()
        key = getattr(torch.DispatchKey, name)
        if not is_here and self._device.type != "cpu":
            return operator(*args, **kwargs)
        with self:
            return operator.redispatch(torch.DispatchKeySet(key), *args, **kwargs)

    def _is_plain(self, made: Tensor) -> bool:
        is_here = made.device.type == self._device.type and made.layout == torch.strided
        return type(made) is Tensor and is_here and made.numel() > 0

    def _guarded(self, made: Tensor, name: str) -> Tensor:
        size = made.untyped_storage().nbytes()
        whole = made.new_full((size + 2 * _GUARD,), self._poison, dtype=torch.uint8)
        storage = own_storage(whole[_GUARD:][: size + self._slack]).untyped_storage()
        tensor = made.new_empty(0).set_(storage, 0, made.shape, made.stride())
        dtype = str(made.dtype).removeprefix("torch.")
        what = f"the {dtype} {list(made.shape)} that it got from {name} at {calling_line()}"
        self._blocks[id(whole)] = _Block(whole, what, weakref.ref(storage))
        return tensor.copy_(made) if name in _SET else tensor
