"""The fork server's process: imports torch once, then forks a worker on each request.

It never opens CUDA, and imports Triton only once the run has settled on a device.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection

from pytest_dsv4.harness.process import lifeline
from pytest_dsv4.harness.process.libraries import Libraries

UNDECIDED, INTERPRETING, COMPILING = b"F", b"I", b"C"
"""The requests for a worker: with no device yet, on a CPU, and on any other."""
WITH_AN_ENGINE, WITH_NO_ENGINE = b"+", b"-"
"""May follow such a request."""
HAS_AN_ENGINE = b"E"
REAP = b"R"
NO_STATUS = b"?"
SPOILT = b"!"
_REAP_SECONDS = 30


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    lifeline.attach(int(sys.argv[2]))
    service = importlib.import_module("pytest_dsv4.harness.process.service")
    importlib.import_module("hypothesis.strategies")  # each module of clauses does
    libraries, shares = Libraries(), sys.argv[3] == "share"
    gc.freeze()
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, 64, 3)
        if not request:
            return
        if request.startswith(REAP):
            control.send(_reap(int(request[1:])))
            continue
        request, wish = request[:1], request[1:]
        if request == INTERPRETING:
            _import_interpreter()
        elif request == COMPILING:
            _import_compiler()
        if wish == WITH_NO_ENGINE and libraries.has_an_engine:
            control.send(HAS_AN_ENGINE)
            return
        engines_too = request == INTERPRETING and wish == WITH_AN_ENGINE
        if (
            shares
            and request != UNDECIDED
            and not libraries.import_noted(request == INTERPRETING and wish != WITH_NO_ENGINE)
        ):
            control.send(SPOILT)
            return
        pid = os.fork()
        if pid == 0:
            try:
                control.close()
                service.serve(
                    _become_worker(*descriptors),
                    functools.partial(libraries.note_imported, engines_too),
                )
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        control.send(b"%d" % pid)


@functools.cache
def _import_interpreter() -> None:
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    with contextlib.suppress(Exception):  # the worker will try again, and can say what is wrong
        importlib.import_module("pytest_dsv4.harness.cpu.interpreter")
        importlib.import_module("triton.experimental.gluon")  # as the first launch would
    gc.freeze()


@functools.cache
def _import_compiler() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    with contextlib.suppress(Exception):  # it only saves time
        # Triton hashes its own library before a process's first launch, for half a second.
        importlib.import_module("triton.runtime.cache").triton_key()
    gc.freeze()


def _become_worker(pipe: int, life: int, log: int) -> Connection:
    os.setsid()
    lifeline.attach(life)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.set_inheritable(pipe, False)
    connection = Connection(pipe)
    # A copy in a child of the target would hide this process's death.
    os.register_at_fork(after_in_child=connection.close)
    return connection


def _reap(pid: int) -> bytes:
    deadline = time.monotonic() + _REAP_SECONDS  # a wedged driver can delay even SIGKILL
    while time.monotonic() < deadline:
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            return b"%d" % os.waitstatus_to_exitcode(status)
        time.sleep(0.005)
    return NO_STATUS
