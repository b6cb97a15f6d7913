"""CUDA graphs on a CPU: record torch operators and Triton launches, then run them again.

As in a real graph, the recording keeps its addresses and its Python scalars, and runs no Python.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .errors import Unsupported
from .modes import ALLOCATORS, OperatorMode
from .placement import Placement, address, tensors_in

_NATIVE = "an emulated graph cannot record the native code that this target calls"
_HOST_READS = {"tolist", "numpy", "cpu", "__array__"}
_ESCAPES = {"data_ptr", "__dlpack__"}


class Graph:
    def __init__(self, on_device: Iterable[torch.Tensor]) -> None:
        """`on_device` are the inputs that would be on a GPU. What is computed from them is too."""
        self._recording = _Recording(on_device)
        self.replay = self._recording.replay

    @property
    def blind_spot(self) -> str | None:
        """Why a wrong result may be the emulation's fault."""
        return _NATIVE if self._recording.escaped else None

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        recording = self._recording
        with torch.random.fork_rng(devices=[]), recording.active():
            yield
        # A real capture runs nothing. Undoing this one also shows whether all of it was recorded.
        recorded = recording.snapshot()
        recording.undo()
        recording.replay()
        reproduced = all(map(torch.equal, recorded, recording.snapshot()))
        recording.undo()
        if not reproduced:
            raise Unsupported(_NATIVE)


class _Recording(OperatorMode):
    def __init__(self, on_device: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.escaped = False
        """Whether an address was handed to code that is not recorded."""
        self.paused = False
        self.placement = Placement(on_device)
        self._nodes: list[Callable[[], object]] = []
        self._memory: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            self._hook_launches(),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
            _Methods(self),
            self,
        ):
            yield

    def _hook_launches(self) -> contextlib.AbstractContextManager[object]:
        interpreter = sys.modules.get("triton.runtime.interpreter")
        if interpreter is None:  # so there is no interpreted kernel to launch
            return contextlib.nullcontext()
        executor, launch = interpreter.GridExecutor, interpreter.GridExecutor.__call__
        return mock.patch.object(
            executor, "__call__", lambda *args, **kwargs: self._launch(launch, args, kwargs)
        )

    def replay(self) -> None:
        for node in self._nodes:
            node()

    def snapshot(self) -> list[torch.Tensor]:
        return [memory.clone() for memory, _ in self._memory.values()]

    def undo(self) -> None:
        for memory, before in self._memory.values():
            memory.copy_(before)

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return operator(*args, **kwargs)
        with self._pause():
            self.placement.expect_capturable(operator, args, kwargs)
            name = operator.overloadpacket.__name__
            if name == "lift_fresh":  # a constant, which later operators may change in place
                self._nodes.append(functools.partial(args[0].copy_, args[0].clone()))
                self.placement.note_constant(args[0])
            if operator.is_view or torch.Tag.inplace_view in operator.tags:
                return operator(*args, **kwargs)
            inputs = self._note((args, kwargs))
            call = functools.partial(operator, *_frozen(args), **_frozen(kwargs))
            result = operator(*args, **kwargs)
            if self.placement.on_device((args, kwargs)):
                self.placement.note_on_device(result)
            if name in ALLOCATORS:
                result.as_strided(
                    (result.untyped_storage().nbytes() // result.itemsize,), (1,)
                ).zero_()
                self._note(result)
                return result
            fresh = [None if address(t) in inputs else t.detach() for t in tensors_in(result)]
            self._note(fresh)
            self._nodes.append(functools.partial(_run_again, call, fresh))
            return result

    def _launch(self, launch: Callable[..., None], args: Any, kwargs: Any) -> None:
        with self._pause():
            # Only a tensor on the device can be given to a kernel.
            self.placement.note_on_device((args, kwargs))
            self._note((args, kwargs))
            args, kwargs = _frozen((args, kwargs))
            self._nodes.append(functools.partial(launch, *args, **kwargs))
            launch(*args, **kwargs)

    def _note(self, tree: object) -> set[int]:
        """Keep what each tensor's memory held when it was first seen. Returns the addresses."""
        for tensor in tensors_in(tree):
            if address(tensor) not in self._memory:
                memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._memory[address(tensor)] = (memory, memory.clone())
        return set(map(address, tensors_in(tree)))


class _Methods(TorchFunctionMode):
    """Sees the ways out of a CPU tensor that never reach the dispatcher."""

    def __init__(self, recording: _Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not self._recording.paused:
            if name in _HOST_READS:
                self._recording.placement.forbid_host_read(f".{name}()", args)
            self._recording.escaped |= name in _ESCAPES
        if name == "one_hot":  # checks its input on the host on a CPU, but not on a GPU
            return _one_hot(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(classes)).long()


def _run_again(call: Callable[[], object], fresh: list[torch.Tensor | None]) -> None:
    for kept, result in zip(fresh, tensors_in(call()), strict=True):
        if kept is not None:
            kept.copy_(result)


def _frozen(tree: Any) -> Any:
    """The same memory, under shapes and strides that later code cannot change."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)
