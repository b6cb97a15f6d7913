"""The one way to the device, of whichever type. What it lacks raises `NotRun`.

To torch, ROCm's GPUs are of the type "cuda" too.
"""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pytest_dsv4.core.errors import BadInput, NotRun
from pytest_dsv4.core.targets import Device

HOST = torch.device("cpu")


class Description(NamedTuple):
    name: str
    devices: int = 0
    platform: str | None = None


def found() -> Device:
    device = torch.accelerator.current_accelerator()
    return device.type if device and torch.accelerator.is_available() else "cpu"


def describe(device: Device) -> Description:
    if device == "cpu":
        return Description(f"{platform.machine()} CPU")
    if device != (present := found()):
        has = "no GPU" if present == "cpu" else f"only {present} and cpu"
        raise BadInput(f"the device is set to {device}, but torch {torch.__version__} sees {has}")
    name = getattr(_module(device), "get_device_name", lambda: device)()
    sm = nvidia_architecture(torch.device(device))
    family = f"sm{sm // 10}0" if sm else "rocm" if device == "cuda" else None
    return Description(name, torch.accelerator.device_count(), family)


@functools.cache
def nvidia_architecture(device: torch.device) -> int:
    """Such as 90. It is 0 for any other maker's, which has no PTX."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def require_nvidia(device: torch.device, what: str, architecture: int = 1) -> None:
    if nvidia_architecture(device) < architecture:
        which = f" of SM{architecture} or newer" * (architecture > 1)
        raise NotRun(f"{what} needs an NVIDIA GPU{which}")


def judge_for(device: torch.device) -> torch.device:
    """Where inputs are made and results judged. That takes float64, and many operators."""
    return device if device.type == "cuda" else HOST


def is_open(device: torch.device) -> bool:
    """Host logic may never open the device, which takes most of a second."""
    return device.type != "cpu" and getattr(_module(device.type), "is_initialized", lambda: True)()


def synchronize(device: torch.device) -> None:
    # A launch that failed unchecked is reported by the next one, not by a wait.
    probe = _probe(device).zero_()
    # `torch.accelerator.synchronize` raises on a backend with no streams, which is no crash.
    getattr(_module(device.type), "synchronize", probe.cpu)()


def free_bytes(device: torch.device) -> int:
    module = _module(device.type)
    if not hasattr(module, "mem_get_info"):
        raise NotRun(f"it needs gigabytes, and {device.type} does not say how many are free")
    module.empty_cache()
    return int(module.mem_get_info()[0])


def trim(device: torch.device, most_bytes: int) -> None:
    """Of what the allocator has cached."""
    # Empty until the device is open. `memory_reserved` would flatten it, at a twentieth of a case.
    statistics: Any = getattr(_module(device.type), "memory_stats_as_nested_dict", dict)()
    if statistics and statistics["reserved_bytes"]["all"]["current"] > most_bytes:
        _module(device.type).empty_cache()


@contextlib.contextmanager
def on_stream(device: torch.device, name: str) -> Iterator[torch.Stream]:
    """Of the harness's own, which begins where the current one has got to."""
    stream, outer = _stream(device, name), torch.accelerator.current_stream()
    stream.wait_stream(outer)
    torch.accelerator.set_stream(stream)
    try:
        yield stream
    finally:
        torch.accelerator.set_stream(outer)


def wait_for(device: torch.device, name: str) -> None:
    torch.accelerator.current_stream().wait_stream(_stream(device, name))


def new_graph(device: torch.device) -> Any:
    """With `capture_begin`, `capture_end` and `replay`."""
    if kind := getattr(_module(device.type), f"{device.type.upper()}Graph", None):
        return kind()
    raise NotRun(f"this torch has no graphs on {device.type}")


def is_capturing() -> bool:
    """A CPU's emulated graph answers for CUDA."""
    device = torch.accelerator.current_accelerator()
    return bool(_module(device.type if device else "cuda").is_current_stream_capturing())


@functools.cache
def _stream(device: torch.device, name: str) -> torch.Stream:
    if not hasattr(_module(device.type), "Stream"):
        raise NotRun(f"this torch has no streams on {device.type}")
    return torch.Stream(device)


@functools.cache
def _probe(device: torch.device) -> torch.Tensor:
    return torch.empty(1, device=device)


def _module(device: Device) -> Any:
    return torch.get_device_module(device)
