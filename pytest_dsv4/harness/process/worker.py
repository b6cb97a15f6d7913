"""Runs cases in a process that can be killed, and turns its hangs and deaths into verdicts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import re
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.errors import BadInput, Kind
from pytest_dsv4.core.targets import Device, Target, is_in_an_adapter
from pytest_dsv4.core.verdicts import Pending, Verdict
from pytest_dsv4.harness.process import helpers
from pytest_dsv4.harness.process.deadline import Clock
from pytest_dsv4.harness.process.forks import Child, ForkServer, HasAnEngine, Spoilt, WorkerError
from pytest_dsv4.harness.process.messages import DUMP_STACK, Declared, Hardware, Order, Setup
from pytest_dsv4.harness.run.activity import Activity

_POLL_SECONDS = 0.1
_MOST_BYTES_AHEAD = 2**14  # a hung worker reads nothing, and a full pipe would block this process
_VISIBLE_DEVICES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
}
_HARNESS_FOLDER = str(Path(__file__).parents[1])


class Executor(Protocol):
    """Where targets run: a `Worker`, or this very process."""

    last_failure: TracebackType | None
    """The frames of the last failure, where they are in this process."""

    def hardware(self) -> Hardware: ...
    def discover(self, source: str) -> Declared: ...
    def compute(self, function: str, *arguments: object) -> Any: ...
    def start(self, target: Target, clause: str, case: Case, timeout: float) -> Pending: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


class _Lost(Exception):
    """The worker is gone: it died, or was killed at a deadline."""

    def __init__(self, how: str, output: str, hung: bool) -> None:
        super().__init__(how)
        self.output, self.hung = output, hung
        self.importing = bool(re.search(r'(?m)^  File "[^<].*", line \d+ in <module>$', output))


@dataclasses.dataclass(eq=False)
class _Job:
    """A case that has been started, and whose verdict has not been taken."""

    check: bytes
    case: bytes
    sent: bool = False
    fresh_at: float | None = None
    """When a worker was started for it, if one was."""


class Worker:
    """Keeps one child process at a time, and one target to a process."""

    def __init__(
        self,
        device: Device | None,
        load_timeout: float,
        on_wait: Callable[[str | None], None] = lambda waiting: None,
    ) -> None:
        """`on_wait` is called as time passes, with "compiling", "loading" or None."""
        self.device = device
        self.last_failure: TracebackType | None = None
        self._load_timeout = load_timeout
        self._on_wait = on_wait
        # Taken now: the host's own tests may change all three later.
        self._environment = dict(os.environ)
        self._folder = str(Path.cwd())
        self._path = [*map(str, sys.path), self._folder]
        self._server: ForkServer | None = None
        self._shares_libraries = True
        self._shares_an_engine: bool | None = None
        """Never for a user's file, which may set the path before it imports an engine."""
        self._child: Child | None = None
        self._owner: object = None
        """What the child serves."""
        self._queue: deque[_Job] = deque()
        self._check: tuple[tuple[Target, str], bytes] | None = None

    def hardware(self) -> Hardware:
        """Also settles `device`, if it was left open."""
        hardware: Hardware = self._ask_afresh("looking for a GPU", "hardware")
        self.device = self.device or hardware.device
        return hardware

    def discover(self, source: str) -> Declared:
        self._shares_an_engine = is_in_an_adapter(source)
        declared: Declared = self._ask_afresh(f"importing {source}", "discover", source)
        return declared

    def compute(self, function: str, *arguments: object) -> Any:
        self._shares_an_engine = None
        return self._ask_afresh(f"calling {function}", "compute", function, *arguments)

    def take_gpu(self, number: int, count: int) -> None:
        """Leave the children one of the `count` visible GPUs. Numbers past the last start over."""
        if variable := _VISIBLE_DEVICES.get(str(self.device)):
            listed = self._environment.get(variable)
            names = listed.split(",") if listed else range(count)
            self._environment[variable] = str(names[number % count]).strip()

    def start(self, target: Target, clause: str, case: Case, timeout: float) -> Pending:
        """The case runs from now on, or once those before it have passed.

        Take verdicts in the order of starting. To pass one over abandons its case.
        """
        surroundings = find_contract(target.contract).surroundings
        self._shares_an_engine = is_in_an_adapter(target.source) and not surroundings
        if not self._check or self._check[0] != (target, clause):
            owner = (target, clause if surroundings else None)
            if owner != self._owner or any(each.sent for each in self._queue):
                self.reset()
            self._queue.clear()
            check = pickle.dumps((target, clause, find_clause(clause).source))
            self._check, self._owner = ((target, clause), check), owner
        is_due = all(each.sent for each in self._queue)
        self._queue.append(job := _Job(self._check[1], pickle.dumps(case)))
        with contextlib.suppress(WorkerError):  # its verdict will meet it again
            if is_due:
                self._send_queue()
        return functools.partial(self._finish, job, target, timeout)

    def _send_queue(self) -> None:
        for place, job in enumerate(self._queue):
            if place and len(job.check) + len(job.case) > _MOST_BYTES_AHEAD:
                return
            if not job.sent:
                job.fresh_at = None if self._child else time.monotonic()
                self._send(Order(job.check, job.case, follows=bool(place)))
                job.sent = True

    def _finish(self, job: _Job, target: Target, timeout: float) -> Verdict:
        while self._queue[0] is not job:
            if self._queue.popleft().sent:
                self.reset()
        try:
            self._send_queue()
        except WorkerError as problem:
            return Verdict("error", detail=str(problem))
        found, reached_target = self._verdict(target, timeout)
        if job.fresh_at is None and not reached_target:  # an earlier case may have left it so
            return self._finish(job, target, timeout)
        self._queue.popleft()
        if found.outcome != "pass":
            self._void_queue()
        if job.fresh_at is None:
            return found
        return dataclasses.replace(found, loading=time.monotonic() - job.fresh_at - found.seconds)

    def _void_queue(self) -> None:
        for job in self._queue:
            job.sent = False

    def _verdict(self, target: Target, timeout: float) -> tuple[Verdict, bool]:
        """Also False if the worker was lost before the target ran."""
        clock = self._clock(timeout)
        try:
            verdict: Verdict = self._receive(clock)
        except WorkerError as problem:
            return Verdict("error", detail=str(problem)), True
        except _Lost as lost:
            if not clock.last_target:
                detail = f"{lost} before the target ran"
                return Verdict("error", detail=detail, output=lost.output), False
            if not lost.hung and lost.importing:
                detail = f"{lost} while the target imported a module"
                return Verdict("error", detail=detail, output=lost.output), True
            kind: Kind = "hang" if lost.hung else "crash"
            stage = clock.last_target if target.stages else None
            seen = (str(lost), lost.output, clock.in_target, stage)
            return Verdict("violation", kind, *seen, symptom=kind), True
        assert self._child is not None
        output = "" if verdict.outcome == "pass" else self._child.log.tail()
        if verdict.spoils_worker:
            self.reset()
        seconds, loading = clock.in_target, clock.waited
        return dataclasses.replace(verdict, output=output, seconds=seconds, loading=loading), True

    def reset(self) -> None:
        """The next case gets a fresh process."""
        self._kill()

    def close(self) -> None:
        if self._server:
            server, self._server = self._server, None
            self._kill()
            server.close()

    def _kill(self) -> str:
        child, self._child = self._child, None
        self._void_queue()
        return child.kill() if child else ""

    def _fork(self) -> Child:
        if self._server and not self._server.alive:
            self.close()
        setup = Setup(self.device, self._environment, self._folder, self._path)
        self._server = self._server or ForkServer(setup, self._shares_libraries)
        try:
            child = Child(self._server, self.device, self._shares_an_engine)
        except (Spoilt, HasAnEngine) as refusal:
            self.close()
            self._shares_libraries &= not isinstance(refusal, Spoilt)
            return self._fork()
        child.connection.send(setup)
        return child

    def _ask_afresh(self, doing: str, method: str, *arguments: object) -> Any:
        self.reset()
        try:
            self._send((method, arguments))
            return self._receive(self._clock(self._load_timeout))
        except _Lost as lost:
            raise BadInput(f"{lost} while {doing}\n{lost.output}".strip()) from None
        except WorkerError as problem:
            raise BadInput(f"while {doing}: {problem}") from None
        finally:
            self.reset()

    def _send(self, message: object) -> None:
        child = self._child = self._child or self._fork()
        with contextlib.suppress(OSError):  # it is dead, which `_receive` will find
            child.connection.send(message)

    def _clock(self, timeout: float) -> Clock:
        assert self._child is not None
        return Clock(timeout, functools.partial(helpers.at_work_for, self._child.pid))

    def _receive(self, clock: Clock) -> Any:
        child = self._child
        assert child is not None
        try:
            reply = self._await(child, clock)
        except (EOFError, OSError):
            output = _without_harness_frames(child.log.tail(lines=60))
            raise _Lost(f"the worker {self._kill()}", output, hung=False) from None
        except KeyboardInterrupt:
            self._kill()
            raise
        if isinstance(reply, BadInput):
            raise reply
        return reply

    def _await(self, child: Child, clock: Clock) -> Any:
        activity, last = Activity(), time.monotonic()
        while True:
            message = child.connection.recv() if child.connection.poll(_POLL_SECONDS) else activity
            # Capped, so that time for which this process was itself stopped does not count.
            clock.advance(min(time.monotonic() - last, 5 * _POLL_SECONDS))
            last = time.monotonic()
            if not isinstance(message, Activity):
                return message
            clock.hear(activity := message)
            if clock.hung:
                stack = self._last_stack(child)
                raise _Lost(f"no answer within {clock.timeout:.3g} s", stack, hung=True)
            if clock.elsewhere > self._load_timeout:
                raise WorkerError(
                    f"still {clock.waiting or 'in the harness'} after {self._load_timeout:g} s "
                    f"(see --dsv4-load-timeout)\n{self._last_stack(child)}"
                )
            self._on_wait(clock.waiting)

    def _last_stack(self, child: Child) -> str:
        """Kill the worker, and say where it was."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, DUMP_STACK)
        time.sleep(0.05)
        output = child.log.tail(lines=60)
        self._kill()
        return _without_harness_frames(output)


def _without_harness_frames(output: str, frames: int = 8) -> str:
    """Cut a faulthandler dump down to its innermost frames, and drop those of the harness."""
    kept = []
    for line in output.splitlines():
        if line.startswith('  File "'):
            frames = 0 if _HARNESS_FOLDER in line and "interpreter" not in line else frames
            if frames <= 0:
                continue
            frames -= 1
        if line and not line.startswith("Extension modules:"):
            kept.append(line)
    return "\n".join(kept)
