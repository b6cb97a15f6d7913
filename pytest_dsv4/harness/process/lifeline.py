"""Ties a process's life to the pytest process, even if that is killed with SIGKILL.

The pytest process holds the only write end of a pipe. When it closes, the kernel itself sends
SIGKILL to the reader's process group, so it works on a child that is stuck in a driver call.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal

_held: set[int] = set()


def create() -> tuple[int, int]:
    """The end to give a child, and the end to hold until it should die."""
    theirs, ours = os.pipe()
    _held.add(ours)
    return theirs, ours


def cut(ours: int) -> None:
    if ours in _held:
        _held.remove(ours)
        os.close(ours)


def attach(theirs: int) -> None:
    """Call in the child, which must lead its own process group."""
    fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(theirs, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(theirs, fcntl.F_SETFL, fcntl.fcntl(theirs, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([theirs], [], [], 0)[0]:  # it closed before the signal was set up
        os._exit(1)


def _drop_copies() -> None:
    for ours in list(_held):
        cut(ours)


# A process that the host's own tests fork must not keep our workers alive.
os.register_at_fork(after_in_child=_drop_copies)
