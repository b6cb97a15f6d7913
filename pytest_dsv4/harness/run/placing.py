"""Memory that lies where an allocator would seldom put it: at an unmapped page, or far apart."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

from pytest_dsv4.core.conditions import Side
from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.harness.run import mappings, memory
from pytest_dsv4.harness.run.bits import own_storage

_UNMAPPED = 2**24  # on either side, on a CPU
_NO_RESERVE = 0x4000  # `mmap` names it only from Python 3.13


def fenced(size: int, side: Side, alignment: int, device: torch.device) -> Tensor:
    """Bytes that begin at an unmapped page, or end as near to one as `alignment` lets them."""
    page = mmap.PAGESIZE if device.type == "cpu" else mappings.page_size(device)
    pages = size // page + 1
    if device.type != "cpu":
        whole, _ = mappings.mapped(device, pages, [range(pages)])
    else:
        whole = _lazily_mapped(pages * page + 2 * _UNMAPPED)
        for edge in (whole[:_UNMAPPED], whole[-_UNMAPPED:]):
            _forbid(edge)
        whole = whole[_UNMAPPED:-_UNMAPPED]
    start = 0 if side == "start" else (len(whole) - size) // alignment * alignment
    return own_storage(whole[start : start + size])


def vast(
    count: int, dtype: torch.dtype, device: torch.device, fill: float, used: Iterable[range]
) -> Tensor:
    """Gigabytes, of which only the `used` elements, in rising runs, cost memory.

    The rest can be read. It holds `fill` on a GPU, and zeros on a CPU.
    """
    if device.type == "cpu":
        return _lazily_mapped(count * dtype.itemsize).view(dtype)
    if mappings.obstacle(device):
        memory.reserve(count * dtype.itemsize, device)
        return torch.full((count,), fill, dtype=dtype, device=device)
    page, own = mappings.page_size(device) // dtype.itemsize, list[range]()
    for run in used:
        first = own.pop().start if own and run.start // page < own[-1].stop else run.start // page
        own.append(range(first, -(-run.stop // page)))
    whole, shared = mappings.mapped(device, -(-count // page), own)
    for run in (*own, *shared):
        whole.view(dtype)[run.start * page : run.stop * page].fill_(fill)
    return whole.view(dtype)[:count]


def _lazily_mapped(size: int) -> Tensor:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as problem:
        raise NotRun(f"needs {size / 2**30:.1f} GiB of addresses") from problem
    return torch.frombuffer(pages, dtype=torch.uint8)


def _forbid(pages: Tensor) -> None:
    address, size = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(len(pages))
    if ctypes.CDLL(None).mprotect(address, size, 0):
        raise NotRun("the system refuses to unmap a page")
