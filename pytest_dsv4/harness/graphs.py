"""CUDA graph capture, and the other ways of ordering work that an engine relies on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.subject import Subject

_DELAY_CYCLES = 6_000_000  # about 3 ms: far longer than a launch takes to reach the GPU


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """Leave the default stream, as an engine does. Capture is not allowed there."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        yield


def delay_stream() -> None:
    """Keep the current stream busy, so that work sent to any other runs ahead of it."""
    torch.cuda._sleep(_DELAY_CYCLES)  # type: ignore[no-untyped-call]


def capture(subject: Subject, work: Callable[[], object]) -> Callable[[], None]:
    """Record `work`, and return what replays it. Warm it up first, on the side stream."""
    graph = torch.cuda.CUDAGraph()
    with subject.running(), on_side_stream():
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        graph.capture_begin()
        try:
            work()
        except BaseException as problem:
            subject.spoils_worker = True
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            if isinstance(problem, Violation):
                raise Violation(problem.kind, f"during graph capture: {problem}") from problem
            raise
        try:
            graph.capture_end()
        except RuntimeError as problem:
            subject.spoils_worker = True
            seen = f"graph capture failed: {str(problem).splitlines()[0]}"
            raise Violation("exception", seen) from problem
    return graph.replay
