"""The pytest process's handle on the fork server, and on the processes that it forks."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe

from pytest_dsv4.core.targets import Device
from pytest_dsv4.harness.process import lifeline, server
from pytest_dsv4.harness.process.messages import Setup

_TUNING = {
    # Two workers' spinning BLAS threads make a small product twenty times slower.
    "OPENBLAS_NUM_THREADS": "1",
    # To give each temporary back to the system, and fault it in again, is a fifth of the CPU lane.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


class WorkerError(Exception):
    """The harness could not start or use a worker. No target is to blame."""


class Spoilt(WorkerError):
    """A library that the fork server imported has opened CUDA in it."""


class HasAnEngine(WorkerError):
    """The fork server has imported one, and the worker must find none."""


class Log:
    """A nameless file that collects a process's output."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (lives as long as its process)

    def tail(self, lines: int = 25, limit: int = 6000) -> str:
        size = os.fstat(self.file.fileno()).st_size
        text = os.pread(self.file.fileno(), limit, max(0, size - limit)).decode(errors="replace")
        return "\n".join(text.strip().splitlines()[-lines:])


class ForkServer:
    def __init__(self, setup: Setup, shares_libraries: bool) -> None:
        if sys.platform != "linux":
            raise WorkerError("the worker needs Linux; use --dsv4-in-process here")
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        life, self._life = lifeline.create()
        self._log = Log()
        program = (
            f"import sys; sys.path[:] = {setup.path!r}; "
            "from pytest_dsv4.harness.process.server import main; main()"
        )
        arguments = (str(theirs.fileno()), str(life), "share" if shares_libraries else "")
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", program, *arguments],
            pass_fds=(theirs.fileno(), life),
            env={**setup.environment, **_TUNING},
            cwd=setup.folder,
            stdin=subprocess.DEVNULL,
            stdout=self._log.file,
            stderr=self._log.file,
            start_new_session=True,
        )
        theirs.close()
        os.close(life)

    def ask(self, request: bytes, descriptors: tuple[int, ...] = ()) -> bytes:
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [request], descriptors)
            if (reply := self._control.recv(64)) == server.SPOILT:
                raise Spoilt
            if reply == server.HAS_AN_ENGINE:
                raise HasAnEngine
            if reply:
                return reply
        raise WorkerError(f"the fork server died:\n{self._log.tail()}")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        lifeline.cut(self._life)
        self._process.kill()
        self._process.wait()
        self._control.close()
        self._log.file.close()


class Child:
    """One forked worker process."""

    def __init__(self, parent: ForkServer, device: Device | None, engine: bool | None) -> None:
        """`engine` says whether it may find one imported, or is None if that does not matter."""
        self._server = parent
        self.log = Log()
        self.connection: Connection
        self.connection, theirs = Pipe()
        life, self._life = lifeline.create()
        request = {None: server.UNDECIDED, "cpu": server.INTERPRETING}.get(device, server.COMPILING)
        request += {True: server.WITH_AN_ENGINE, False: server.WITH_NO_ENGINE, None: b""}[engine]
        try:
            self.pid = int(parent.ask(request, (theirs.fileno(), life, self.log.file.fileno())))
        except BaseException:
            self._release()
            raise
        finally:
            theirs.close()
            os.close(life)

    def kill(self) -> str:
        """End the process and all that it started. Says how it ended."""
        for send in (os.killpg, os.kill):  # it may not lead its group yet
            with contextlib.suppress(ProcessLookupError):
                send(self.pid, signal.SIGKILL)
        self._release()
        try:
            status = self._server.ask(server.REAP + b"%d" % self.pid)
        except WorkerError:
            status = server.NO_STATUS
        if status == server.NO_STATUS:
            return "died"
        code = int(status)
        return f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}"

    def _release(self) -> None:
        lifeline.cut(self._life)
        self.connection.close()
        self.log.file.close()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
