"""What a metadata clause's body receives: the ways of running one case on one target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from pytest_dsv4.contracts.metadata.cases import Batch, MetadataCase
from pytest_dsv4.contracts.metadata.limits import limits_of, takes_ragged
from pytest_dsv4.contracts.metadata.oracle import Produced, tokens_of
from pytest_dsv4.contracts.metadata.tensors import Buffers
from pytest_dsv4.core.errors import AdapterError
from pytest_dsv4.core.records import DecodeMetadata
from pytest_dsv4.harness.run import graphs
from pytest_dsv4.harness.run.subject import Inputs, Subject


class MetadataTrial:
    """Each method yields one `Produced` for each step. No input may be written."""

    def __init__(self, case: MetadataCase, subject: Subject) -> None:
        self.case = case
        self._subject = subject
        self._buffers = Buffers(case, subject.device)
        self._target = subject.start(self._buffers.fixed_inputs())

    def eager(self) -> Iterator[Produced]:
        for step, batch in enumerate(self.case.steps):
            yield self.produced(step, self._call(batch))

    def replayed(self) -> Iterator[Produced]:
        """Capture one graph for each shape of batch, then replay each step, as an engine does.

        The result is consumed inside the graph, so it is read at the address that was captured.
        """
        captured: dict[object, tuple[Callable[[], None], list[DecodeMetadata]]] = {}
        for batch in self.case.steps:
            if batch.shape not in captured:
                consumed: list[DecodeMetadata] = []
                work = functools.partial(self.produce_and_consume, self.warm_up(batch), consumed)
                captured[batch.shape] = (
                    graphs.capture(self._subject, work, self.on_device()),
                    consumed,
                )
        for step, batch in enumerate(self.case.steps):
            replay, (result,) = captured[batch.shape]
            self.prepare(batch)
            with self._subject.running():
                replay()
            yield self.produced(step, result, "replay")

    # The parts of a step in a graph. A pipeline puts them in a larger one.

    def on_device(self) -> list[torch.Tensor]:
        return [buffer.tensor for buffer in self._buffers.on_device]

    def warm_up(self, batch: Batch) -> Inputs:
        """Returns the inputs on which to capture the graph for batches of this shape."""
        with graphs.on_side_stream(self._subject.device):
            self._call(batch.for_capture())
        return self.prepare(batch.for_capture())

    def prepare(self, batch: Batch) -> Inputs:
        inputs = self._buffers.load(batch)
        with self._subject.running():
            self._target.plan(inputs)
        return inputs

    def produce_and_consume(self, inputs: Inputs, consumed: list[DecodeMetadata]) -> None:
        lengths, table = self._as_record(self._target(inputs))
        consumed.append(DecodeMetadata(lengths.clone(), None if table is None else table.clone()))

    def produced(self, step: int, result: DecodeMetadata, how: str = "") -> Produced:
        self._buffers.check()
        batch, table, target = self.case.steps[step], self._buffers.table, self._subject.target
        return Produced(
            batch=batch,
            tokens=tokens_of(batch, self.case.compress_ratio),
            least_context=limits_of(target).least_context,
            context_lens=result.context_lens.flatten().tolist(),
            given_table=table.staged if table else None,
            table=result.block_table,
            per_request_table=not takes_ragged(target),
            when=f"{how or 'step'} {step + 1}: " if how or len(self.case.steps) > 1 else "",
        )

    def _call(self, batch: Batch) -> DecodeMetadata:
        inputs = self.prepare(batch)
        with self._subject.running():
            return self._as_record(self._target(inputs))

    def _as_record(self, result: object) -> DecodeMetadata:
        record = result if isinstance(result, DecodeMetadata) else DecodeMetadata(result)  # type: ignore[arg-type]
        for tensor in record if record.block_table is not None else record[:1]:
            if not isinstance(tensor, torch.Tensor) or tensor.is_floating_point():
                got = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
                raise AdapterError(
                    "a metadata target returns a tensor of integers, or a "
                    f"pytest_dsv4.DecodeMetadata of them; this one returned {got}"
                )
            if tensor.device.type != self._subject.device.type:
                raise AdapterError(f"the result is on {tensor.device}, and the inputs are not")
        return record
