"""What a top-k clause's body receives: the ways of running one case on one target."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from pytest_dsv4.contracts.topk.case import ITEM_SIZE, TopkCase
from pytest_dsv4.contracts.topk.limits import limits_of
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.contracts.topk.tensors import Buffers
from pytest_dsv4.harness import graphs, memory
from pytest_dsv4.harness.subject import Subject


class TopkTrial:
    """Each method yields one `Selection` for each step, valid until the next is asked for.

    Every call is guarded: a write outside `out` is a violation, whatever the clause.
    """

    def __init__(self, case: TopkCase, subject: Subject) -> None:
        self.case = case
        self.keywords = limits_of(subject.target)
        self._subject = subject
        # The buffer, its twin, and the masks that compare them.
        memory.reserve(case.rows * case.stride * (2 * ITEM_SIZE[case.dtype] + 2), subject.device)
        self.buffers = Buffers(case, subject.device, "scores" in self.keywords.clobbers)
        self._inputs = self.buffers.inputs()
        self._target = subject.start(self._inputs)
        self._consumed = torch.empty_like(self.buffers.out.tensor)
        self._step = 0

    def eager(self) -> Iterator[Selection]:
        for step in range(len(self.case.steps)):
            self.buffers.stage(step)
            self._call()
            yield self._selection(step, self.buffers.out.tensor)

    def again(self) -> Selection:
        """The step that was last yielded, called once more."""
        self._call()
        return self._selection(self._step, self.buffers.out.tensor)

    def replayed(self) -> Iterator[Selection]:
        """Capture on the first step, then replay each step through the same buffers.

        As in an engine, the lengths are written before the replay, while the scores are produced
        and the result is consumed inside it.
        """
        self.warm_up(0)
        replay = graphs.capture(self._subject, self.produce_select_consume, self.on_device())
        for step in range(len(self.case.steps)):
            self.prepare(step)
            with self._subject.running():
                replay()
            yield self.consumed(step, "replay")

    def behind_a_slow_producer(self) -> Iterator[Selection]:
        """On a stream that is not the default, and is still producing the scores."""
        for step in range(len(self.case.steps)):
            self.warm_up(step)  # a compile would outlast the delay
            with graphs.on_side_stream(self._subject.device), self._subject.running():
                graphs.delay_stream()
                self.produce_select_consume()
            yield self.consumed(step)

    # The parts of a step that is not called eagerly. A pipeline puts them in a larger graph.

    def on_device(self) -> list[torch.Tensor]:
        return [buffer.tensor for buffer in self.buffers.all]

    def warm_up(self, step: int) -> None:
        """Compile, let the target make what it makes on first use, and prepare the step."""
        self.buffers.stage(step)
        with graphs.on_side_stream(self._subject.device):
            self._call()
        self._plan()

    def prepare(self, step: int) -> None:
        self.buffers.stage(step)
        self._plan()

    def produce_select_consume(self) -> None:
        self.buffers.scores.publish()
        self.buffers.out.publish()
        self._target(self._inputs)
        self._consumed.copy_(self.buffers.out.tensor)

    def consumed(self, step: int, how: str = "") -> Selection:
        self.buffers.check()
        return self._selection(step, self._consumed, how)

    def _call(self) -> None:
        self.buffers.publish()
        with self._subject.running():
            self._target.plan(self._inputs)
            self._target(self._inputs)
        self.buffers.check()

    def _plan(self) -> None:
        """The host's share of a step, at a time when the scores do not exist yet."""
        self.buffers.scores.spoil()
        for buffer in self.buffers.metadata:
            buffer.publish()
        with self._subject.running():
            self._target.plan(self._inputs)

    def _selection(self, step: int, out: torch.Tensor, how: str = "") -> Selection:
        buffers, rows = self.buffers, self.case.steps[step]
        self._step = step
        windows = [(row.start, self.case.count(row)) for row in rows]
        starts, counts = torch.tensor(windows, device=buffers.device).unbind(1)
        label = f"{how or 'step'} {step + 1}, " if how or len(self.case.steps) > 1 else ""
        table = buffers.page_table.staged if buffers.page_table else None
        return Selection(
            buffers.scores.staged, starts, counts, out.clone(), table, self.case.page_size, label
        )
