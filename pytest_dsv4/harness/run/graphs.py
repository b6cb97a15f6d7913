"""CUDA graph capture, and the other ways of ordering work that an engine relies on."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator

import torch

from pytest_dsv4.core.errors import NotRun, Violation
from pytest_dsv4.harness.cpu.errors import Unsupported
from pytest_dsv4.harness.run import accelerator, blame, memory
from pytest_dsv4.harness.run.subject import Subject


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Leave the default stream, as an engine does. Capture is not allowed there."""
    if device.type == "cpu":
        yield
        return
    accelerator.synchronize(device)
    with accelerator.on_stream(device, "side"):
        yield
    # Or memory that the side stream has yet to write could be handed out again on this one.
    accelerator.wait_for(device, "side")


def capture(
    subject: Subject, work: Callable[[], object], on_device: Iterable[torch.Tensor]
) -> Callable[[], None]:
    """Record `work`, and return what replays it. Warm it up first, on the side stream.

    On a CPU the graph is emulated, and `on_device` says which inputs stand for device memory.
    """
    try:
        if subject.device.type != "cpu":
            return _capture_on_gpu(subject, work)
        return _emulate(subject, work, on_device)
    except Violation as problem:
        problem.args = (f"during graph capture: {problem}",)
        raise


def _emulate(
    subject: Subject, work: Callable[[], object], on_device: Iterable[torch.Tensor]
) -> Callable[[], None]:
    from pytest_dsv4.harness.cpu import emulation  # a GPU has no use for it

    subject.simulated.add("CUDA graphs were emulated")
    graph = emulation.Graph(on_device)
    try:
        with subject.running(), graph.capture():
            work()
    except Unsupported as reason:
        raise NotRun(str(reason)) from None
    subject.blind_spot = subject.blind_spot or graph.blind_spot

    def replay() -> None:
        try:
            graph.replay()
        except Exception as problem:  # of a kernel or an operator, on this step's values
            raise blame.judge(problem, subject.device) from problem

    return replay


def _capture_on_gpu(subject: Subject, work: Callable[[], object]) -> Callable[[], None]:
    graph = accelerator.new_graph(subject.device)
    memory.trim(subject.device)  # a graph cannot reuse what the warm-up left cached
    with subject.running(), on_side_stream(subject.device), _no_collection():
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        graph.capture_begin()
        try:
            work()
        except BaseException:
            subject.spoils_worker = True
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        try:
            graph.capture_end()
        except RuntimeError as problem:
            subject.spoils_worker = True
            raise Violation("exception", str(problem).splitlines()[0], "capture") from problem
    replay: Callable[[], None] = graph.replay
    return replay


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """An earlier failure's traceback may hold a dead graph, and to free one spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
