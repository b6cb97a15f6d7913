"""The guarded buffers of one case."""

from __future__ import annotations

import math

import torch

from pytest_dsv4.contracts.router import values
from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.harness.run.bits import mix
from pytest_dsv4.harness.run.guards import POISON, Guarded

_WOULD_WIN = 2.0**100
_HOST_CELLS = 2**13  # up to here, an operation on the host takes less than a launch


class Buffers:
    def __init__(self, case: RouterCase, device: torch.device) -> None:
        self.case = case
        self.device = device
        row, column = case.logit_strides
        shape, dtype = (case.rows, case.experts), getattr(torch, case.dtype)
        self.logits = Guarded("logits", shape, dtype, device, _WOULD_WIN, row, column_stride=column)
        dtype = getattr(torch, case.bias_dtype)
        self.bias = Guarded("bias", shape[1:], dtype, device, _WOULD_WIN, case.strides.bias)
        self.live_rows = self.packed = None
        if case.padded:
            self.live_rows = Guarded("live_rows", (1,), torch.int32, device, 0)
        if case.packed:
            shape, stride = (case.rows, case.top_k), case.strides.packed
            self.packed = Guarded("packed", shape, torch.int32, device, POISON, stride, True)
        self.all = tuple(filter(None, (self.logits, self.bias, self.live_rows, self.packed)))

    def inputs(self) -> dict[str, object]:
        return {
            "logits": self.logits.tensor,
            "bias": self.bias.tensor,
            "top_k": self.case.top_k,
            "scale": self.case.scale,
            "live_rows": self.live_rows.tensor[0] if self.live_rows else None,
            "packed": self.packed.tensor if self.packed else None,
            "pdl": None,
            "device": self.device,
        }

    def stage(self, number: int) -> None:
        """Prepare the inputs of one step. The target sees them once they are published."""
        case, step = self.case, self.case.steps[number]
        salt = mix(mix(case.seed), number)
        maker = self.device if case.rows * case.experts > _HOST_CELLS else torch.device("cpu")
        roots = values.roots_for(salt, case.experts, maker)
        self.bias.staged.copy_(values.bias(step, salt, roots, case.bias_dtype), non_blocking=True)
        salts = mix(torch.arange(case.rows, device=maker), salt)
        for first, row in enumerate(step.palette[: case.rows]):
            rows = slice(first, None, len(step.palette))
            logits = values.logits(row, salts[rows], roots, case.dtype)
            self.logits.staged[rows].copy_(logits, non_blocking=True)
        if self.live_rows and step.live is not None:
            self.live_rows.staged.fill_(step.live)
            if case.nan_padding:
                self.logits.staged[step.live :] = math.nan
