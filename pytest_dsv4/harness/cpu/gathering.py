"""A large load as one NumPy gather. Triton's interpreter copies each element with its own call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from triton.runtime import interpreter

_LEAST_ELEMENTS = 512  # below this, NumPy's fixed costs outweigh what it saves
_ADDRESSES = 2**56
_FIRST_ADDRESS = 8  # an array cannot start at null


def load(
    original: Callable[..., Any], builder: Any, pointers: Any, mask: Any, other: Any, *hints: Any
) -> Any:
    addresses, element = pointers.data, pointers.get_element_ty()
    if addresses.size < _LEAST_ELEMENTS or mask.data.shape != addresses.shape:
        return original(builder, pointers, mask, other, *hints)
    dtype, wanted = interpreter._get_np_dtype(element), mask.data.astype(bool, copy=False)
    read = addresses.ravel() if (is_whole := wanted.all()) else addresses[wanted]
    places = read - np.uint64(_FIRST_ADDRESS)
    bits = int(np.bitwise_or.reduce(places))
    is_plain = bits < _ADDRESSES and not bits % dtype.itemsize
    if not is_plain or (other is not None and other.data.dtype != dtype):
        return original(builder, pointers, mask, other, *hints)
    places >>= np.uint64(dtype.itemsize.bit_length() - 1)
    values = _all_memory(dtype).take(places.view(np.int64))
    if is_whole:
        return interpreter.TensorHandle(values.reshape(addresses.shape), element)
    filled = np.full(addresses.shape, 0 if other is None else other.data, dtype)
    filled[wanted] = values
    return interpreter.TensorHandle(filled, element)


@functools.cache
def _all_memory(dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    interface = {
        "version": 3,
        "data": (_FIRST_ADDRESS, True),
        "shape": (_ADDRESSES // dtype.itemsize,),
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
