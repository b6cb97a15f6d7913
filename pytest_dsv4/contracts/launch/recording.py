"""Observes how Triton kernels are really launched: the PDL attribute, the wait and the signal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from pytest_dsv4.core.records import Launch


@contextlib.contextmanager
def observed(device: torch.device) -> Iterator[list[Launch]]:
    """The list grows by one for each Triton launch."""
    seen: list[Launch] = []
    with _compiled(seen) if device.type == "cuda" else _interpreted(seen):
        yield seen


def _compiled(seen: list[Launch]) -> contextlib.AbstractContextManager[object]:
    """Reads the binary that was launched, so no name of an argument matters."""
    original = JITFunction.run

    def run(*args: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel = original(*args, warmup=warmup, **kwargs)
        if not warmup:
            seen.append(of_binary(kernel))
        return kernel

    return mock.patch.object(JITFunction, "run", run)


def of_binary(kernel: Any) -> Launch:
    ptx = kernel.asm["ptx"]
    return Launch(
        pdl=bool(kernel.metadata.launch_pdl),
        waits="griddepcontrol.wait" in ptx,
        signals="griddepcontrol.launch_dependents" in ptx,
    )


def _interpreted(seen: list[Launch]) -> contextlib.AbstractContextManager[object]:
    from triton.runtime.interpreter import GridExecutor

    from pytest_dsv4.harness.cpu.intrinsics import executed

    original = GridExecutor.__call__

    def launch(*args: Any, **kwargs: Any) -> None:
        executed.clear()
        original(*args, **kwargs)
        pdl = bool(kwargs.get("launch_pdl"))
        seen.append(Launch(pdl, "gdc_wait" in executed, "gdc_launch_dependents" in executed))

    return mock.patch.object(GridExecutor, "__call__", launch)
