"""Tells the pytest process what the worker is doing, so that a compile is not taken for a hang."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

_SAMPLE_SECONDS = 0.1

# (part of a file's path, function or None for any) whose presence on the stack means a compile.
_COMPILERS = (
    ("/triton/compiler/compiler.py", "compile"),
    ("/triton/runtime/build.py", None),
    ("/torch/utils/cpp_extension.py", None),
    ("/torch/_dynamo/convert_frame.py", "_compile"),
    ("/torch/_inductor/compile_fx.py", None),
    ("/tvm_ffi/cpp/", None),
    ("/flashinfer/jit/", None),
    ("/sglang/kernels/jit/utils/compile/", None),
    ("/cutlass/base_dsl/compiler.py", None),
    ("/tilelang/engine/", None),
    ("/cupy/cuda/compiler.py", None),
    ("/numba/core/compiler.py", None),
    ("/subprocess.py", None),  # nvcc, ninja, cmake
    ("/filelock/", None),  # another process is compiling the same thing
)

# Each of these times one configuration of a kernel, which may hang.
_TUNERS = (
    ("/triton/runtime/autotuner.py", "_bench"),
    ("/torch/_inductor/runtime/triton_heuristics.py", "bench"),
)


@dataclass(frozen=True)
class Activity:
    target: str | None = None
    """The name of the target that is running, or None for the harness."""
    waiting: str | None = None
    """Either "compiling", "loading" or None."""
    progress: int = 0
    """Grows while a slow simulation is getting somewhere."""


class Reporter:
    """Sends each change of activity. A thread samples the stack for compiles and imports."""

    def __init__(self, send: Callable[[Activity], None]) -> None:
        self._send = send
        self._now = Activity()
        self.progress: Callable[[], int] = lambda: 0
        self.lock = threading.Lock()
        """Held while sending, so that others can share the channel."""

    def watch_this_thread(self) -> None:
        threading.Thread(target=self._sample, args=(threading.get_ident(),), daemon=True).start()

    @contextlib.contextmanager
    def in_target(self, name: str) -> Iterator[None]:
        outer = self._now.target
        self._enter(name)
        try:
            yield
        finally:
            self._enter(outer)

    def _enter(self, target: str | None) -> None:
        with self.lock:
            self._change(Activity(target, None, self._now.progress))

    def _sample(self, thread: int) -> None:
        last_tuned = None
        while True:
            time.sleep(_SAMPLE_SECONDS)
            with self.lock:
                stack = _stack_of(thread)
                tuned = next((frame for frame in stack if _is_in(frame, _TUNERS)), None)
                moved_on = tuned is not None and tuned is not last_tuned
                waiting = "compiling" if moved_on else _waiting_for(stack)
                self._change(Activity(self._now.target, waiting, self.progress()))
                last_tuned, stack = tuned, []  # a frame that is kept keeps its tensors

    def _change(self, activity: Activity) -> None:
        if activity != self._now:
            self._now = activity
            self._send(activity)


def _stack_of(thread: int) -> list[FrameType]:
    """The innermost frame first."""
    # In Python 3.11, a collection in mid-walk can let the thread free the frame being read, which
    # crashes. Not `gc.disable`, whose state that thread saves and restores around a capture.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        stack, frame = [], sys._current_frames().get(thread)
        while frame is not None:
            stack.append(frame)
            frame = frame.f_back
        return stack
    finally:
        gc.set_threshold(*thresholds)


def _waiting_for(stack: list[FrameType]) -> str | None:
    for frame in stack:
        if frame.f_code.co_name in ("_find_and_load", "exec_module", "load_library"):
            return "loading"
        if _is_in(frame, _COMPILERS):
            return "compiling"
    return None


def _is_in(frame: FrameType, places: Sequence[tuple[str, str | None]]) -> bool:
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    return any(part in file and name in (None, function) for part, name in places)
