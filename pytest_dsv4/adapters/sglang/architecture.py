"""Makes one of SGLang's modules dispatch as on another GPU, past its memoised checks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.core.errors import AdapterError


@contextlib.contextmanager
def dispatching_as(arch: int, module: ModuleType) -> Iterator[None]:
    """SGLang's own checks run again. Their caches, and what Triton compiles for, are left alone."""
    memoised = locate("is_arch_support_pdl", module.__name__)
    check = getattr(memoised, "__wrapped__", memoised)
    major, minor = divmod(arch, 10)
    numbers = SimpleNamespace(major=major, minor=minor)
    answers = {"get_jit_cuda_arch": lambda: numbers, "current_arch": lambda: _cuda_arch(numbers)}
    home = sys.modules[check.__module__]
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(module, "is_arch_support_pdl", check))
        asked = {
            (owner, name): patches.enter_context(mock.patch.object(owner, name, side_effect=answer))
            for owner in (home, module)
            for name, answer in answers.items()
            if hasattr(owner, name)
        }
        yield
    if not any(question.called for (owner, _), question in asked.items() if owner is home):
        raise AdapterError("SGLang's PDL check never asked for the architecture that was simulated")


def _cuda_arch(properties: SimpleNamespace) -> Any:
    arch = locate("CudaArch", "sglang.kernels.arch._cuda")()
    arch.props = properties
    return arch
