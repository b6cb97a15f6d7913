"""Imports in the fork server what an earlier worker needed, for all later ones.

Large libraries are always shared. An engine's own modules hold state, so they are shared only among
the built-in adapters, on a CPU, where that import opens no device.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import sys
from unittest import mock

_LIBRARIES = frozenset(
    (
        *("aiohttp", "fastapi", "huggingface_hub", "jinja2", "networkx", "numpy", "openai"),
        *("pydantic", "requests", "scipy", "sklearn", "sympy", "torch", "transformers"),
    )
)
_ENGINES = frozenset(("sglang", "vllm"))
_NOT_INITIALISED = 3


class Libraries:
    """A list of modules in a file that the server and its workers share."""

    def __init__(self) -> None:
        self._file = os.memfd_create("libraries")
        self._read = 0
        self._known: set[str] = set()
        self._count = 0

    @property
    def has_an_engine(self) -> bool:
        return not _ENGINES.isdisjoint(sys.modules)

    def note_imported(self, engines_too: bool) -> None:
        """In a worker."""
        if len(sys.modules) != self._count:
            self._count = len(sys.modules)
            new = [name for name in list(sys.modules) if name not in self._known]
            self._known.update(new)
            packages = _LIBRARIES | _ENGINES if engines_too else _LIBRARIES
            wanted = (name for name in new if name.partition(".")[0] in packages)
            os.write(self._file, "".join(f"{name}\n" for name in wanted).encode())

    def import_noted(self, engines_too: bool) -> bool:
        """In the server. False if that opened CUDA, after which no fork could use it."""
        noted = os.pread(self._file, os.fstat(self._file).st_size - self._read, self._read)
        self._read += len(noted)
        with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
            for name in noted.decode().split():
                is_an_engines = name.partition(".")[0] in _ENGINES
                try:
                    if engines_too or not is_an_engines:
                        importlib.import_module(name)
                except Exception:  # it only saves time
                    # Its adapter gave it stand-ins, which those that follow may rest on too.
                    engines_too &= not is_an_engines
        self._known, self._count = set(sys.modules), len(sys.modules)
        gc.freeze()
        return not (noted and _cuda_is_open())


def _cuda_is_open() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALISED)
