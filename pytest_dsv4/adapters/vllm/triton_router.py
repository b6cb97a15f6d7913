"""Loads vLLM's Triton router, whose kernel exists only if the platform is CUDA at import."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from pytest_dsv4.adapters.lookup import folder_of, locate
from pytest_dsv4.adapters.vllm.simulation import StandIn
from pytest_dsv4.core.errors import AdapterError

FILE = "model_executor/layers/fused_moe/router/dsv4_topk.py"
_COMPILED = ("vllm._C", "vllm._C_stable_libtorch")


@functools.cache
def module() -> Any:
    """Loaded by itself: its package imports every MoE backend."""
    path = folder_of("vllm") / FILE
    spec = importlib.util.spec_from_file_location("vllm_dsv4_topk", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise AdapterError(f"dsv4_topk has moved: there is no {path}")
    locate("triton", "vllm.triton_utils")  # on the real platform
    loaded = importlib.util.module_from_spec(spec)
    with mock.patch.dict(vars(sys.modules["vllm.platforms"]), current_platform=_cuda_platform()):
        spec.loader.exec_module(loaded)
    return loaded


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
    platform = module().current_platform
    capability = mock.Mock(return_value=divmod(arch, 10))

    def supports_pdl() -> bool:
        check = type(platform).is_arch_support_pdl
        check = functools.partial(getattr(check, "__wrapped__", check.__func__), type(platform))
        with mock.patch.multiple(
            torch.cuda, get_device_capability=capability, current_device=lambda: 0
        ):
            return bool(check())

    with mock.patch.object(module(), "current_platform", StandIn(is_arch_support_pdl=supports_pdl)):
        yield
    if not capability.called:
        raise AdapterError("vLLM never asked for the architecture that was simulated")
