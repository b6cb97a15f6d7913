"""The guarded tensors of one case, made from its kernel's declaration."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from pytest_dsv4.contracts.kernel import (
    Buffer,
    Kernel,
    Reads,
    Scratch,
    Updates,
    dtype_name,
    shape_of,
)
from pytest_dsv4.contracts.saved import Recorded
from pytest_dsv4.harness.run import accelerator, memory
from pytest_dsv4.harness.run.guards import FAR_APART, Fence, Guarded, check_all

Tensors = dict[str, torch.Tensor]


class Buffers:
    def __init__(
        self,
        kernel: Kernel,
        case: Any,
        device: torch.device,
        features: Collection[str] = (),
        fence_of: Callable[[str], Fence | None] = lambda name: None,
    ) -> None:
        self.kernel, self.case, self.device, self._fence_of = kernel, case, device, fence_of
        self.roles = kernel.given(case, features)
        self.guarded = {name: self._allocate(name, role) for name, role in self.roles.items()}
        self.staged: Tensors = {name: buffer.staged for name, buffer in self.guarded.items()}
        """What the target sees once it is published, and what else `values` leaves the oracle."""
        self.judge = accelerator.judge_for(device)
        self._at_the_judge = self.staged if self.judge == device else {}
        self.step = 0
        self._after: dict[int, Tensors] = {}

    def stage(self, step: int, for_capture: bool = False) -> None:
        case, recorded = self.case, isinstance(self.case, Recorded)
        staged = self.to_judge()
        if not recorded or case.stages_recipe:
            values = self.kernel.part("values")
            name = "stage_for_capture" if for_capture else "stage"
            getattr(values, name, values.stage)(case, step, staged)
        if recorded:
            for name, tensor in (case.to_capture_on() if for_capture else case.tensors).items():
                if name in self.guarded:
                    staged[name].copy_(tensor)
                else:
                    staged[name] = tensor.to(self.judge)
        if staged is not self.staged:
            for name, buffer in self.guarded.items():
                buffer.staged.copy_(staged[name])
        self.step = step
        for name, state in self._after.get(step - 1, {}).items():
            self.staged[name].copy_(state)

    def to_judge(self) -> Tensors:
        """`staged`, or a copy of it on the host."""
        if self._at_the_judge is not self.staged:
            self._at_the_judge.update((n, each.staged.cpu()) for n, each in self.guarded.items())
        return self._at_the_judge

    def keep_state(self, outputs: Tensors) -> None:
        """For the next step to start from."""
        updated = (name for name, role in self.roles.items() if isinstance(role, Updates))
        self._after[self.step] = {name: outputs[name] for name in updated}

    def inputs(self) -> dict[str, object]:
        """Of the staged step."""
        inputs: dict[str, object] = {**dict.fromkeys(self.kernel.buffers), "device": self.device}
        inputs.update((name, value(self.case)) for name, value in self.kernel.fixed.items())
        for name, buffer in self.guarded.items():
            inputs[name] = buffer.given if self.roles[name].axes else buffer.tensor[0]
        for name, size in self.sizes(self.step).items():
            inputs[name] = self.guarded[name].tensor[:size] if name in self.guarded else size
        return inputs

    def sizes(self, step: int) -> dict[str, Any]:
        """What a graph freezes, and a step can change."""
        sizes = {name: role.in_use for name, role in self.roles.items() if role.in_use}
        return {name: of(self.case, step) for name, of in {**sizes, **self.kernel.stepwise}.items()}

    def mark_what_is_writable(self) -> None:
        """For the outputs that the staged step may write only in part."""
        if may_write := getattr(self.kernel.part("oracle"), "may_write", None):
            for name, mask in may_write(self.case, self.step, self.to_judge()).items():
                self.guarded[name].writable = mask.to(self.device)

    def check(self) -> None:
        self.mark_what_is_writable()
        check_all(list(self.guarded.values()))

    def _allocate(self, name: str, role: Buffer) -> Guarded:
        case, writable = self.case, not isinstance(role, Reads)
        shape, fill = shape_of(role.axes, case) or (1,), role.fill
        row, column = role.strides(case) if role.strides else (0, 0)
        device = torch.device("cpu") if getattr(role, "on_host", False) else self.device
        fill = fill(case) if callable(fill) else fill
        dtype, before = _dtype(role, case), role.rows_before(case)
        is_far = shape[0] * row >= FAR_APART
        size = math.prod(shape) * dtype.itemsize if is_far else bytes_of(role, case)
        memory.reserve(3 * size, device)  # it, its twin, and masks to compare them
        fence = None if before or is_far or not size else self._fence_of(name)
        guarded = Guarded(name, shape, dtype, device, fill, row, writable, column, before, fence)
        guarded.scratch = isinstance(role, Scratch)
        return guarded


def bytes_of(role: Buffer, case: Any) -> int:
    shape, row = shape_of(role.axes, case) or (1,), role.strides(case)[0] if role.strides else 0
    return max(math.prod(shape), shape[0] * row) * _dtype(role, case).itemsize


def _dtype(role: Buffer, case: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, dtype_name(role, case))
    return dtype
