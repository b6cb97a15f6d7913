"""What a top-k clause's body receives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pytest_dsv4.contracts.dtypes import ITEM_SIZE
from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.contracts.topk.limits import limits_of
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.contracts.topk.tensors import Buffers
from pytest_dsv4.contracts.trial import SteppedTrial
from pytest_dsv4.harness.run import memory
from pytest_dsv4.harness.run.bits import send
from pytest_dsv4.harness.run.subject import Subject


class TopkTrial(SteppedTrial[Selection]):
    """The lengths are written before a replay, and the scores inside it."""

    def __init__(self, case: TopkCase, subject: Subject) -> None:
        self.case = case
        self.keywords = limits_of(subject.target)
        # The buffer, its twin, and the masks that compare them.
        memory.reserve(case.rows * case.stride * (2 * ITEM_SIZE[case.dtype] + 2), subject.device)
        self.buffers = buffers = Buffers(case, subject.device, "scores" in self.keywords.clobbers)
        produced = (buffers.scores, buffers.out)
        super().__init__(subject, len(case.steps), buffers.inputs(), produced, buffers.metadata)

    def _stage(self, step: int) -> None:
        self.buffers.stage(step)

    def _consume(self, returned: object) -> Sequence[torch.Tensor]:
        return [self.buffers.out.tensor.clone()]

    def _judged(self, step: int, outputs: Sequence[torch.Tensor], when: str) -> Selection:
        buffers = self.buffers
        windows = [(row.start, self.case.count(row)) for row in self.case.steps[step]]
        starts, counts = send(windows, buffers.device).unbind(1)
        table = buffers.page_table.staged if buffers.page_table else None
        return Selection(
            buffers.scores.staged, starts, counts, outputs[0], table, self.case.page_size, when
        )
