"""The ways of running a kernel over a case's steps: eagerly, in a graph, behind a producer."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import torch

from pytest_dsv4.harness.run import graphs
from pytest_dsv4.harness.run.guards import Guarded, check_all
from pytest_dsv4.harness.run.subject import Inputs, Subject

Result = TypeVar("Result")


class SteppedTrial(abc.ABC, Generic[Result]):
    """Each way of running yields one result for each step, valid until the next is asked for.

    Every call is guarded: a stray write is a violation, whatever the clause.
    """

    def __init__(
        self,
        subject: Subject,
        steps: int,
        inputs: Inputs,
        produced: Sequence[Guarded],
        planned: Sequence[Guarded],
    ) -> None:
        """As in an engine, `planned` is written before a replay, and `produced` inside it."""
        self._subject = subject
        self._steps = range(steps)
        self._inputs = dict(inputs)
        self._produced, self._planned = produced, planned
        self._target = subject.start(self._inputs)
        self._outputs: Sequence[torch.Tensor] = ()
        self._step = 0

    @abc.abstractmethod
    def _stage(self, step: int) -> None:
        """Write one step into the staged side of the buffers."""

    @abc.abstractmethod
    def _consume(self, returned: object) -> Sequence[torch.Tensor]:
        """Copies of what the call produced. This runs inside the graph."""

    @abc.abstractmethod
    def _judged(self, step: int, outputs: Sequence[torch.Tensor], when: str) -> Result:
        """What a clause makes its demands of."""

    def eager(self) -> Iterator[Result]:
        for step in self._steps:
            self._stage(step)
            self._call()
            yield self.consumed(step)

    def again(self) -> Result:
        """The step that was last yielded, called once more."""
        self._call()
        return self.consumed(self._step)

    def replayed(self, late: Sequence[Guarded] = ()) -> Iterator[Result]:
        """Capture on the first step, then replay each step through the same buffers.

        The kernel just before the target lets its dependents start, and only then writes `late`.
        """
        self.warm_up(0, late)
        replay = graphs.capture(
            self._subject, lambda: self.produce_and_call(late), self.on_device()
        )
        for step in self._steps:
            self.prepare(step)
            with self._subject.running():
                replay()
            yield self.consumed(step, "replay")

    def behind_a_slow_producer(self) -> Iterator[Result]:
        """On a stream that is not the default, and is still producing the inputs."""
        from pytest_dsv4.harness.run import producers

        for step in self._steps:
            self.warm_up(step)  # a compile would outlast the delay
            with graphs.on_side_stream(self._subject.device), self._subject.running():
                producers.delay_stream()
                self.produce_and_call()
            yield self.consumed(step)

    # The parts of a step that is not called eagerly. A pipeline puts them in a larger graph.

    def on_device(self) -> list[torch.Tensor]:
        return [buffer.tensor for buffer in (*self._produced, *self._planned)]

    def warm_up(self, step: int, late: Sequence[Guarded] = ()) -> None:
        """Compile, let the target make what it makes on first use, and prepare the step."""
        self._stage(step)
        with graphs.on_side_stream(self._subject.device):
            _publish_late(late)
            self._call()
        self._check()
        self.plan()

    def prepare(self, step: int) -> None:
        self._stage(step)
        self.plan()

    def produce_and_call(self, late: Sequence[Guarded] = ()) -> Sequence[torch.Tensor]:
        for buffer in self._produced:
            if buffer not in late:
                buffer.publish()
        _publish_late(late)
        self._outputs = self._consume(self._target(self._inputs))
        return self._outputs

    def consumed(self, step: int, how: str = "") -> Result:
        self._check()
        self._step = step
        when = f"{how or 'step'} {step + 1}, " if how or len(self._steps) > 1 else ""
        return self._judged(step, [output.clone() for output in self._outputs], when)

    def _call(self) -> None:
        for buffer in (*self._produced, *self._planned):
            buffer.publish()
        with self._subject.running():
            self._target.plan(self._inputs)
            returned = self._target(self._inputs)
        self._outputs = self._consume(returned)

    def plan(self) -> None:
        """The host's share of a step, at a time when what is produced does not exist yet."""
        for buffer in self._produced:
            buffer.spoil()
        for buffer in self._planned:
            buffer.publish()
        with self._subject.running():
            self._target.plan(self._inputs)

    @staticmethod
    def _take(*returned: torch.Tensor) -> list[torch.Tensor]:
        """Copy what a target allocated, and spoil it: recycled, it would pass for a result."""
        copies = [tensor.detach().clone() for tensor in returned]
        with torch.inference_mode():
            for tensor in returned:
                tensor.fill_(
                    math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
                )
        return copies

    def _check(self) -> None:
        check_all((*self._produced, *self._planned))


def _publish_late(buffers: Sequence[Guarded]) -> None:
    if buffers:
        from pytest_dsv4.harness.run import producers

        producers.publish_late(buffers)
