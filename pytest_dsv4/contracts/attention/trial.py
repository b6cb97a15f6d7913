"""What an attention clause's body receives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.attention.limits import limits_of
from pytest_dsv4.contracts.attention.oracle import Attended
from pytest_dsv4.contracts.attention.tensors import Buffers
from pytest_dsv4.contracts.trial import SteppedTrial
from pytest_dsv4.core.errors import AdapterError, Violation
from pytest_dsv4.harness.run.subject import Subject


class AttentionTrial(SteppedTrial[Attended]):
    """The queries, indices and cache are written inside a graph; lengths and sink before it."""

    def __init__(self, case: AttentionCase, subject: Subject) -> None:
        self.case = case
        self.keywords = limits_of(subject.target)
        self.buffers = buffers = Buffers(case, subject.device)
        steps = len(case.steps)
        super().__init__(subject, steps, buffers.inputs(), buffers.produced, buffers.planned)

    def native(self) -> Iterator[Attended]:
        """The same steps without the padding heads, or none if the target takes no such count."""
        if self.case.heads in self.keywords.heads:
            yield from AttentionTrial(replace(self.case, padded=False), self._subject).eager()

    def beside_other_rows(self, kept: slice) -> Attended:
        """The first step again, but only `kept` keep their rows: the rest take the second's."""
        self._stage(0)
        rows = list(filter(None, (self.buffers.indices, self.buffers.lengths)))
        saved = [buffer.staged[kept].clone() for buffer in rows]
        self.buffers.stage_rows(1, salt=1)
        for buffer, before in zip(rows, saved, strict=True):
            buffer.staged[kept] = before
        return self.again()

    def _stage(self, step: int) -> None:
        self.buffers.stage(step)

    def _consume(self, returned: object) -> Sequence[torch.Tensor]:
        if not isinstance(returned, torch.Tensor) or not returned.is_floating_point():
            got = getattr(returned, "dtype", type(returned).__name__)
            raise AdapterError(f"an attention target returns a tensor of floats, not {got}")
        return self._take(returned)

    def _judged(self, step: int, outputs: Sequence[torch.Tensor], when: str) -> Attended:
        buffers, live, (out,) = self.buffers, slice(self.case.heads), outputs
        if out.shape != buffers.q.tensor.shape:
            shapes = (tuple(tensor.shape) for tensor in (out, buffers.q.tensor))
            raise Violation("wrong", when + "the output has shape {}, not {}".format(*shapes))
        return Attended(
            q=buffers.q.staged[:, live],
            kv=buffers.clean_kv,
            named=buffers.named(),
            scale=self.case.scale,
            sink=buffers.sink.staged[live] if buffers.sink else None,
            out=out[:, live],
            when=when,
        )
