"""Keeps a case that would take minutes out of Triton's interpreter, where it would seem to hang."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .errors import Unsupported

_reasons: list[str] = []


@contextlib.contextmanager
def no_launches(reason: str) -> Iterator[None]:
    _reasons.append(reason)
    try:
        yield
    finally:
        _reasons.pop()


def check() -> None:
    if _reasons:
        raise Unsupported(_reasons[-1])
