"""GPU addresses of which only chosen pages are mapped, through the driver's own interface."""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.harness.run import accelerator

_UNMAPPED = 2**30  # on either side
_SHARED_PAGES = (64, 8, 1)  # a call maps one whole allocation, so a long gap needs large ones

_to_undo: list[list[Callable[[], object]]] = []


def obstacle(device: torch.device) -> str | None:
    if not accelerator.nvidia_architecture(device):
        return "unmapped pages need an NVIDIA GPU"
    try:
        _driver()
    except ImportError:
        return "unmapped pages need cuda-bindings: pip install 'pytest-dsv4[gpu]'"
    return None


@functools.cache
def page_size(device: torch.device) -> int:
    if reason := obstacle(device):
        raise NotRun(reason)
    torch.accelerator.synchronize()  # makes torch's context the current one
    least = _driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(_call("cuMemGetAllocationGranularity", _on_this_gpu(), least))


def mapped(
    device: torch.device, pages: int, own: Sequence[range]
) -> tuple[torch.Tensor, list[range]]:
    """The bytes of that many pages, between unmapped ones. Only those in `own` cost memory.

    The others all share a few allocations. Also returns one run of pages on each of those.
    """
    release()
    page, driver, block = page_size(device), _driver(), _Block()
    size, undo = pages * page, block.undo
    reserved = _call("cuMemAddressReserve", size + 2 * _UNMAPPED, 0, 0, 0)
    undo.append(functools.partial(_call, "cuMemAddressFree", reserved, size + 2 * _UNMAPPED))
    start = int(reserved) + _UNMAPPED

    def allocate(count: int) -> Any:
        handle = _call("cuMemCreate", count * page, _on_this_gpu(), 0)
        undo.append(functools.partial(_call, "cuMemRelease", handle))
        return handle

    def place(run: range, handle: Any) -> None:
        span = (start + run.start * page, len(run) * page)
        _call("cuMemMap", *span, 0, handle, 0)
        undo.append(functools.partial(_call, "cuMemUnmap", *span))

    shared = functools.cache(allocate)
    between = list(_between(own, pages))
    for run in own:
        place(run, allocate(len(run)))
    for run in between:
        place(run, shared(len(run)))
    access = driver.CUmemAccessDesc()
    access.location = _on_this_gpu().location
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _call("cuMemSetAccess", start, size, [access], 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    block.__cuda_array_interface__ = interface
    return torch.as_tensor(block, device=device), [*{len(run): run for run in between}.values()]


def release() -> None:
    """Of the blocks that no tensor uses. A finaliser cannot: it may run during a capture."""
    if _to_undo:
        torch.accelerator.synchronize()
    while _to_undo:
        for step in reversed(_to_undo.pop()):
            step()


class _Block:
    """Each tensor on the addresses keeps it alive."""

    __cuda_array_interface__: dict[str, object]

    def __init__(self) -> None:
        self.undo: list[Callable[[], object]] = []
        weakref.finalize(self, _to_undo.append, self.undo)


def _between(own: Sequence[range], pages: int) -> Iterator[range]:
    at = 0
    for run in (*own, range(pages, pages)):
        while at < run.start:
            count = next(count for count in _SHARED_PAGES if at + count <= run.start)
            yield range(at, at := at + count)
        at = run.stop


@functools.cache
def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def _on_this_gpu() -> Any:
    driver = _driver()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = torch.accelerator.current_device_index()
    return properties


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if int(status):
        raise NotRun(f"the driver cannot map pages here: {function} gave {status.name}")
    return results[0] if results else None
