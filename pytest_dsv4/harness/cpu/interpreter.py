"""Repairs to Triton's interpreter, so that a target is never blamed for its faults.

Import this only with TRITON_INTERPRET=1. Each repair has a test against torch.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from . import intrinsics, patching, type_caches
from .errors import CannotRepair
from .patching import Patch, keep, replace, wrap

launches = 0
"""How many kernels this process has interpreted."""
programs = 0
"""How many programs of them."""


@functools.cache
def repair() -> None:
    if isinstance(tl.zeros, triton.JITFunction):
        raise CannotRepair(
            "Triton was imported before the CPU lane could turn its interpreter on; "
            "set TRITON_INTERPRET=1, or drop --dsv4-in-process"
        )
    patching.apply(_table())
    # Engines ask this, and a torch with no GPU raises.
    torch.cuda.is_current_stream_capturing = lambda: False


def _table() -> dict[str, dict[str, Patch]]:
    pdl = {name: replace(intrinsics.noting(name)) for name in ("gdc_wait", "gdc_launch_dependents")}
    return {
        "triton.runtime.interpreter": {
            "TensorHandle": keep,
            "_LangPatchScope": keep,
            "_get_np_dtype": type_caches.remembering_dtypes,
            "_patch_lang": wrap(_patch_once_per_launch),
            "_patch_lang_tensor": wrap(_patch_tensor),
        },
        "triton.runtime.interpreter.InterpreterBuilder": {
            "binary_op": wrap(_binary),
            "cast_impl": wrap(_cast),
            "create_dot": wrap(_dot),
            "create_fma": wrap(_fma),
            "create_fp_to_fp": wrap(_convert),
            "create_histogram": replace(_histogram),
            "create_maxnumf": replace(lambda self, a, b: self.binary_op(a, b, np.fmax)),
            "create_minnumf": replace(lambda self, a, b: self.binary_op(a, b, np.fmin)),
            "get_all_ones_value": wrap(_all_ones),
            "get_bf16?": replace(lambda self, value: _to_bf16([value])),
            "set_grid_idx": wrap(_next_program),
        },
        # Overflow checks triple the time, and end in an assertion that is off outside debug mode.
        "triton.runtime.interpreter.interpreter_builder": {
            "options": functools.partial(dataclasses.replace, sanitize_overflow=False)
        },
        "triton.runtime.interpreter.InterpreterOptions": {"sanitize_overflow": keep},
        "triton.runtime.interpreter.ReduceOps": {"sum": wrap(_sum)},
        "triton.runtime.interpreter.ScanOps": {"cumsum": wrap(_cumsum)},
        "triton.runtime.interpreter.GridExecutor": {"__call__": wrap(_launch)},
        "triton.runtime.autotuner.Autotuner": {"run": wrap(_first_config)},
        "triton.language.core.block_type": {"__init__": type_caches.remembering_blocks},
        "triton.language.core.tensor": {"__init__": type_caches.remembering_shapes},
        "triton.language.extra.libdevice": {"exp": keep},  # nothing else imports it
        "triton.language.extra": {"libdevice": intrinsics.with_maths},
        # Triton loads this package twice: as an attribute, and for `import`.
        "triton.language.extra:cuda": {"libdevice": intrinsics.with_maths, **pdl},
        "triton.language.extra.cuda": {"libdevice": intrinsics.with_maths, **pdl},
        "triton.language.extra.cuda.gdc": pdl,
    }


def _histogram(self: Any, data: Any, bins: int, mask: Any) -> Any:
    """It counts a value equal to `bins` in the last bin."""
    values = data.data if mask is None else data.data[mask.data]
    values = values[(values >= 0) & (values < bins)].astype(np.int64)
    return interpreter.TensorHandle(np.bincount(values, minlength=bins).astype(np.int32), tl.int32)


def _all_ones(original: Callable[..., Any], self: Any, dtype: Any) -> Any:
    """`~` on an unsigned integer raises."""
    if not dtype.scalar.is_int_unsigned() or dtype.scalar.is_bool():
        return original(self, dtype)
    return interpreter.TensorHandle(
        ~np.zeros(1, dtype=interpreter._get_np_dtype(dtype.scalar)), dtype.scalar
    )


def _convert(original: Callable[..., Any], self: Any, source: Any, dtype: Any, *rest: Any) -> Any:
    """It reads e4m3's NaN as 480, and goes through each element in Python."""
    if source.dtype.scalar != tl.float8e4nv:
        return original(self, source, dtype, *rest)
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    return self.cast_impl(
        interpreter.TensorHandle(values[source.data.view(np.uint8)], tl.float32), dtype
    )


def _first_config(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Timing the others needs a GPU."""
    self.configs = self.configs[:1]
    return original(self, *args, **kwargs)


# bf16 is held as uint16, on which the interpreter does integer arithmetic.


def _is_bf16(handle: Any) -> bool:
    return bool(handle.dtype.scalar == tl.bfloat16)


def _widen(handle: Any) -> Any:
    if not _is_bf16(handle):
        return handle
    return interpreter.TensorHandle(
        (handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32
    )


def _to_bf16(data: Any) -> Any:
    rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _cast(original: Callable[..., Any], self: Any, source: Any, dtype: Any) -> Any:
    if dtype.scalar == tl.bfloat16:
        return _to_bf16(_widen(source).data)
    return original(self, _widen(source), dtype)


def _binary(original: Callable[..., Any], self: Any, a: Any, b: Any, op: Any) -> Any:
    result = original(self, _widen(a), _widen(b), op)
    if result.data.dtype == np.bool_:  # it keeps the operands' type, which a broadcast restores
        return interpreter.TensorHandle(result.data, tl.int1)
    return _to_bf16(result.data) if _is_bf16(a) else result


def _fma(original: Callable[..., Any], self: Any, a: Any, b: Any, c: Any) -> Any:
    result = original(self, _widen(a), _widen(b), _widen(c))
    return _to_bf16(result.data) if _is_bf16(c) else result


def _dot(original: Callable[..., Any], self: Any, a: Any, b: Any, *rest: Any) -> Any:
    return original(self, _widen(a), _widen(b), *rest)


def _sum(original: Callable[..., Any], self: Any, values: Any) -> Any:
    if not _is_bf16(values.handle):
        return original(self, values)
    total = np.sum(_widen(values.handle).data, axis=self.axis, keepdims=self.keep_dims)
    return self.to_tensor(_to_bf16(total).data, values.dtype)


def _cumsum(original: Callable[..., Any], self: Any, values: Any) -> Any:
    if not _is_bf16(values.handle):
        return original(self, values)
    totals = np.cumsum(_widen(values.handle).data, axis=self.axis)
    return [self.to_tensor(_to_bf16(totals).data, values.dtype)]


def _patch_tensor(original: Callable[..., Any], tensor: Any, scope: Any) -> None:
    """A loop bound is a one-element array, which NumPy 2.4 no longer turns into an int."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


# Every call of a `@triton.jit` function patches the whole language again, which is most of a
# launch's time. Once for each module's view of the language is enough.

_patched: set[int] | None = None


def _patch_once_per_launch(original: Callable[..., Any], function: Any) -> Any:
    if _patched is not None:
        if id(function.__globals__) in _patched:
            return interpreter._LangPatchScope()
        _patched.add(id(function.__globals__))
    return original(function)


def _next_program(original: Callable[..., Any], *args: Any) -> Any:
    global programs
    programs += 1
    return original(*args)


def _launch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global launches, _patched
    launches += 1
    _patched = set()
    try:
        with np.errstate(all="ignore"):  # a GPU does not warn of overflow or NaN either
            return original(*args, **kwargs)
    finally:
        _patched = None
