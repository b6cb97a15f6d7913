"""Loads vLLM's Triton router, whose kernel exists only if the platform is CUDA at import."""

from __future__ import annotations

import contextlib
import functools
import runpy
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from pytest_dsv4.adapters.lookup import file_of, locate
from pytest_dsv4.adapters.vllm.simulation import StandIn
from pytest_dsv4.core.errors import AdapterError

_FILE = "model_executor/layers/fused_moe/router/dsv4_topk.py"
_PLATFORM = ("current_platform", "vllm.platforms")
_COMPILED = ("vllm._C", "vllm._C_stable_libtorch")


@functools.cache
def load_dsv4_topk() -> Any:
    """Its file is run by itself, since its package imports every MoE backend."""
    with mock.patch.object(locate(*_PLATFORM), "is_cuda", return_value=True):
        return runpy.run_path(file_of("vllm", _FILE), run_name="dsv4_topk")["dsv4_topk"]


@functools.cache
def _cuda_platform() -> Any:
    """vLLM's own class. With no GPU its compiled operators, which it never calls here, stay out."""
    absent = [] if torch.cuda.is_available() else [n for n in _COMPILED if n not in sys.modules]
    sys.modules.update({name: ModuleType(name) for name in absent})
    try:
        return locate("CudaPlatform", "vllm.platforms.cuda")()
    finally:
        for name in absent:
            del sys.modules[name]


@contextlib.contextmanager
def dispatching_as(arch: int) -> Iterator[None]:
    """Only vLLM's check sees `arch`: Triton asks torch the same question, and needs the truth."""
    platform = _cuda_platform()
    answer = locate("DeviceCapability", "vllm.platforms.interface")(*divmod(arch, 10))
    capability = mock.Mock(return_value=answer)

    def supports_pdl() -> bool:
        check = type(platform).is_arch_support_pdl
        check = functools.partial(getattr(check, "__wrapped__", check.__func__), type(platform))
        # Up to 0.35.0 it asks torch, and later the platform.
        with (
            mock.patch.multiple(
                torch.cuda, get_device_capability=capability, current_device=lambda: 0
            ),
            mock.patch.object(type(platform), "get_device_capability", capability),
        ):
            return bool(check())

    # Not `mock.patch.dict`, which would also take away the names that Triton's interpreter adds.
    names = load_dsv4_topk().__globals__
    names["current_platform"] = StandIn(is_arch_support_pdl=supports_pdl)
    try:
        yield
    finally:
        names["current_platform"] = locate(*_PLATFORM)
    if not capability.called:
        raise AdapterError("vLLM never asked for the architecture that was simulated")
