"""Makes SIGTERM end a run as Ctrl-C does, with every verdict so far in its report."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def as_interrupt() -> Iterator[None]:
    """A handler of the host's own is left alone."""
    with _swapped(signal.SIG_DFL, _interrupt):
        yield


@contextlib.contextmanager
def as_usual() -> Iterator[None]:
    """For the host's tests: no handler in Python can end one that is stuck in native code."""
    with _swapped(_interrupt, signal.SIG_DFL):
        yield


def _interrupt(number: int, frame: object) -> None:
    # `timeout` sends it twice, and the second must not break off the writing of the report.
    signal.signal(signal.SIGTERM, _ignore)
    raise KeyboardInterrupt("SIGTERM")


def _ignore(number: int, frame: object) -> None:
    """Not `SIG_IGN`, which the processes that start from now on would inherit."""


@contextlib.contextmanager
def _swapped(old: signal._HANDLER, new: signal._HANDLER) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    swaps = in_main_thread and signal.getsignal(signal.SIGTERM) == old
    if swaps:
        signal.signal(signal.SIGTERM, new)
    try:
        yield
    finally:
        if swaps and signal.getsignal(signal.SIGTERM) in (new, _ignore):
            signal.signal(signal.SIGTERM, old)
