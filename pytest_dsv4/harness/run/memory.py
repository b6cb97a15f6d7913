"""Keeps a lack of memory from looking like a fault."""

from __future__ import annotations

import os

import torch

from pytest_dsv4.core.errors import NotRun

_GIB = 2**30


def reserve(size: int, device: torch.device) -> None:
    """Raise `NotRun` unless `size` bytes can be had. Asking is slow, so small sizes pass."""
    if size < 2 * _GIB:
        return
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    if free < size + _GIB:
        raise NotRun(f"needs {size / _GIB + 1:.0f} GiB, and {free / _GIB:.0f} GiB is free")


def trim() -> None:
    """Give back what earlier cases cached. Each graph has a pool that no other reuses."""
    # Empty until CUDA is open. `memory_reserved` would flatten it first, at a twentieth of a case.
    statistics = torch.cuda.memory_stats_as_nested_dict()
    if statistics and statistics["reserved_bytes"]["all"]["current"] > _GIB:
        torch.cuda.empty_cache()
