"""Whether a worker is waiting for a process that it started, as for a compiler.

Seen from outside, since native code that starts one may hold the GIL and shows in no Python frame.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

_WAITS_FOR_A_CHILD = ("do_wait", "pipe_read", "pipe_wait")


def at_work_for(worker: int) -> bool:
    """A helper that only sleeps, like an idle pool of compilers, excuses no hang."""
    states = _states_of_helpers(worker)
    if {"R", "D"} & states:
        return True
    with contextlib.suppress(OSError):
        waits_in = Path(f"/proc/{worker}/wchan").read_text()
        return "S" in states and any(name in waits_in for name in _WAITS_FOR_A_CHILD)
    return False


def _states_of_helpers(worker: int) -> set[str]:
    """Of its descendants, and of the orphans that are still in its session."""
    processes = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # it has ended meanwhile
            state, parent, _, session, *_ = file.read_bytes().rpartition(b")")[2].split()
            processes[int(file.parent.name)] = (state.decode(), {int(parent), int(session)})
    family = {worker}
    while joining := {pid for pid, (_, kin) in processes.items() if kin & family} - family:
        family |= joining
    return {processes[pid][0] for pid in family - {worker}}
