"""What a pipeline clause's body receives."""

from __future__ import annotations

import torch

from pytest_dsv4.contracts.metadata.cases import MetadataCase
from pytest_dsv4.contracts.metadata.trial import MetadataTrial
from pytest_dsv4.contracts.pipeline.cases import PipelineCase
from pytest_dsv4.contracts.topk.trial import TopkTrial
from pytest_dsv4.core.records import DecodeMetadata
from pytest_dsv4.harness.run import graphs
from pytest_dsv4.harness.run.subject import Subject


def contexts_from(producer: Subject, case: MetadataCase) -> torch.Tensor:
    """[steps, tokens], once they are seen to be right. A consumer plans from these very ones."""
    contexts = []
    for produced in MetadataTrial(case, producer).replayed():
        produced.expect_exact()
        contexts.append(produced.context_lens)
    return torch.tensor(contexts, device=producer.device)


class PipelineTrial:
    """Each violation names the stage that is to blame."""

    def __init__(self, case: PipelineCase, subject: Subject) -> None:
        self.case = case
        self._producer, self._consumer = subject.stages
        # Alone first: a bad length can wedge the consumer, and a hang cannot say who caused it.
        with self._producer.answerable():
            self._contexts = contexts_from(self._producer, case.metadata)

    def expect_both_right_in_one_graph(self) -> None:
        producer, consumer = self._producer, self._consumer
        with producer.answerable():
            metadata = MetadataTrial(self.case.metadata, producer)
            inputs = metadata.warm_up(self.case.metadata.steps[0])
        with consumer.answerable():
            topk = TopkTrial(self.case.topk, consumer)
            topk.warm_up(0)
        results: list[DecodeMetadata] = []
        lengths = topk.buffers.lengths

        def decode_step() -> None:
            with producer.answerable():
                metadata.produce_and_consume(inputs, results)
            lengths.tensor.copy_(results[0].context_lens.flatten())
            topk.produce_and_call()

        with consumer.answerable():
            replay = graphs.capture(consumer, decode_step, metadata.on_device() + topk.on_device())
            for step, batch in enumerate(self.case.metadata.steps):
                with producer.answerable():
                    metadata.prepare(batch)
                topk.buffers.stage(step)
                lengths.staged.copy_(self._contexts[step])
                topk.plan()
                lengths.spoil()  # only the producer may supply them
                with consumer.running():
                    replay()
                with producer.answerable():
                    metadata.produced(step, results[0], "replay").expect_exact()
                # A producer may give 1 for 0. Such a row selects its first score, whatever it is.
                selection = topk.consumed(step, "replay")
                selection.counts = lengths.staged.long()
                selection.expect_exact()
