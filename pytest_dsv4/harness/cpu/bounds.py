"""Holds each access of an interpreted kernel to the allocations of the tensors that it was given.

A store outside is always refused, since it would corrupt this process. A load is on request.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from .errors import OutOfBounds

_NOT_THE_TARGETS = ("/triton/runtime/", "/triton/language/", "/torch/", "/contextlib.py")
_HARNESS = (str(Path(__file__).parent), "/pytest_dsv4/harness/")


class _Argument(NamedTuple):
    name: str
    start: int
    end: int


_arguments: list[_Argument] = []
_origins: dict[int, _Argument] = {}
"""By a pointer's first address, which a broadcast, a reshape and a cast all keep."""
_checks_loads = False


@contextlib.contextmanager
def checking_loads(wanted: bool) -> Iterator[None]:
    global _checks_loads
    before, _checks_loads = _checks_loads, wanted
    try:
        yield
    finally:
        _checks_loads = before


def calling_line() -> str:
    """The innermost one that is neither Triton's, nor torch's, nor the harness's."""
    frame: FrameType | None = sys._getframe()
    while frame and any(part in frame.f_code.co_filename for part in _NOT_THE_TARGETS + _HARNESS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def launching(arguments: Iterable[tuple[str, Any]]) -> None:
    _arguments.clear()
    _origins.clear()
    for name, value in arguments:
        _note(name, value)


def _note(name: str, value: Any) -> None:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            _note(f"{name}[{index}]", item)
    elif hasattr(value, "untyped_storage"):
        storage = value.untyped_storage()
        _arguments.append(
            _Argument(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        )
        _origins.setdefault(value.data_ptr(), _arguments[-1])
    elif hasattr(value, "base"):  # a descriptor, or a tensor under another dtype
        _note(name, value.base)


def offset(original: Callable[..., Any], builder: Any, pointer: Any, by: Any) -> Any:
    moved = original(builder, pointer, by)
    if origin := _origins.get(pointer.data.item(0)):
        _origins.setdefault(moved.data.item(0), origin)
    return moved


def load(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
    if _checks_loads:
        _check(args[0], args[1].data, is_store=False)
    return original(builder, *args, **kwargs)


def storing(pointer_at: int, mask_at: int | None = None) -> Callable[..., Any]:
    """For a store or an atomic, whose arguments have these positions."""

    def checked(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
        _check(args[pointer_at], True if mask_at is None else args[mask_at].data, is_store=True)
        return original(builder, *args, **kwargs)

    return checked


def _check(pointers: Any, mask: Any, is_store: bool) -> None:
    first = pointers.data.item(0)
    holders = (each for each in _arguments if each.start <= first < each.end)
    origin = _origins.get(first) or next(holders, None)
    if origin is None:  # made from an integer, so it may lead to a tensor that was not given
        return
    at = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool, copy=False)]
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    if not at.size or (origin.start <= int(at.min()) and int(at.max()) + width <= origin.end):
        return
    at = at.astype(np.int64)
    for each in _arguments:  # `tl.where` can choose among them
        at = at[(at < each.start) | (at + width > each.end)]
    if at.size:
        before, past = origin.start - int(at.min()), int(at.max()) + width - origin.end
        place = f"{before} bytes before the start" if before > 0 else f"{past} bytes past the end"
        access = "a store" if is_store else "a load"
        seen = f"{access} reaches {place} of the argument {origin.name} (at {calling_line()})"
        raise OutOfBounds(seen, origin.name, is_store)
