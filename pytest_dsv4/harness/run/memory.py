"""Keeps a lack of memory from looking like a fault."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from pytest_dsv4.core.errors import AdapterError, NotRun
from pytest_dsv4.harness.run import accelerator, mappings
from pytest_dsv4.harness.run.blame import NO_MEMORY

_GIB = 2**30


def reserve(size: int, device: torch.device) -> None:
    """Raise `NotRun` unless `size` bytes can be had. Asking is slow, so small sizes pass."""
    if size < 2 * _GIB:
        return
    if device.type != "cpu":
        free = accelerator.free_bytes(device)
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    if free < size + _GIB:
        raise NotRun(f"needs {size / _GIB + 1:.0f} GiB, and {free / _GIB:.0f} GiB is free")


@contextlib.contextmanager
def rationed(device: torch.device) -> Iterator[None]:
    """A right target may convert the whole of a vast buffer. That must not exhaust the host."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if device.type == "cpu" and before[0] == resource.RLIM_INFINITY:
        held = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_DATA, (held + 3 * _GIB, before[1]))
    try:
        yield
    except AdapterError as problem:
        if NO_MEMORY.search(str(problem)):
            raise NotRun("the target needs gigabytes of its own for a cache this large") from None
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def trim(device: torch.device) -> None:
    """Give back what earlier calls cached. Each graph has a pool that no other reuses."""
    mappings.release()
    accelerator.trim(device, _GIB // 2)
