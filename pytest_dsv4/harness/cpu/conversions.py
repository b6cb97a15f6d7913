"""CUDA's conversions between types. NumPy lacks bf16 and FP8, so a handle holds their bits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from .errors import Unsupported

_FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
}


def values_of(handle: Any) -> Any:
    """An array on which NumPy's arithmetic is right."""
    name = handle.dtype.scalar.name
    if name == "bf16":
        return (handle.data.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if name.startswith("fp8"):
        return _fp8_values(_torch_fp8(name))[handle.data.view(np.uint8)]
    return handle.data


def handle_of(values: Any, dtype: Any) -> Any:
    """Rounds once, to nearest even."""
    if dtype.name == "bf16":
        data = _bits(_as_fp32(values).bfloat16(), np.uint16)
    elif dtype.name.startswith("fp8"):
        fp8 = _torch_fp8(dtype.name)
        largest = torch.finfo(fp8).max
        data = _bits(_as_fp32(values).clamp(-largest, largest).to(fp8), np.uint8)
    else:
        data = values.astype(interpreter._get_np_dtype(dtype), copy=False)
    return interpreter.TensorHandle(data, dtype)


def cast(builder: Any, source: Any, dtype: Any) -> Any:
    values, dtype = values_of(source), dtype.scalar
    if values.dtype.kind == "f" and dtype.is_int():
        values = _saturated(values, dtype)
    return handle_of(values, dtype)


def convert(builder: Any, source: Any, dtype: Any, rounding: Any) -> Any:
    """Between floats, if one is FP8 or the rounding is not the usual one."""
    result = cast(builder, source, dtype)
    if rounding is None or rounding.name == "RTNE":
        return result
    if rounding.name != "RTZ" or dtype.scalar.is_fp8():
        raise Unsupported(f"Triton's interpreter cannot round to {dtype.scalar} by {rounding.name}")
    too_far = np.abs(values_of(result)) > np.abs(values_of(source))
    bits = result.data.view(f"u{result.data.itemsize}")
    return interpreter.TensorHandle((bits - too_far).view(result.data.dtype), dtype.scalar)


def bf16_constant(builder: Any, value: float) -> Any:
    return handle_of(np.array([value], dtype=np.float32), tl.bfloat16)


def rounded_to_odd(nearest: Any, error: Any) -> Any:
    """Of the two floats around `nearest + error`, the odd one, which is safe to round again."""
    even = nearest.view(f"u{nearest.itemsize}") % 2 == 0
    beyond = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(even & (error != 0) & np.isfinite(error), beyond, nearest)


def _as_fp32(values: Any) -> torch.Tensor:
    single = np.array(values, dtype=np.float32)
    if not np.can_cast(values.dtype, np.float32):
        error = values.astype(np.float64 if values.itemsize < 8 else np.longdouble) - single
        if error.any():
            single = np.asarray(rounded_to_odd(single, error))
    return torch.from_numpy(single)


def _bits(tensor: torch.Tensor, unsigned: Any) -> Any:
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(unsigned)


def _saturated(values: Any, dtype: Any) -> Any:
    """PTX's `cvt.rzi`. It has no form for 8 bits, which are the low half of 16."""
    width = max(dtype.int_bitwidth, 16)
    limits = np.iinfo(f"{'int' if dtype.is_int_signed() else 'uint'}{width}")
    wide = values.astype(np.float64)
    result = wide.clip(limits.min, limits.max).astype(limits.dtype)
    top, top_bit = np.array([limits.max, limits.min or limits.max // 2 + 1], dtype=limits.dtype)
    result = np.where(wide >= limits.max, top, result)  # float64 may not hold the limit itself
    nan = top_bit if width == 64 or values.dtype == np.float64 else 0
    return np.where(np.isnan(wide), nan, result)


def _torch_fp8(name: str) -> torch.dtype:
    if name not in _FP8:
        raise Unsupported(f"Triton's interpreter cannot convert {name}")
    return _FP8[name]


@functools.cache
def _fp8_values(fp8: torch.dtype) -> Any:
    return torch.arange(256, dtype=torch.uint8).view(fp8).float().numpy()
