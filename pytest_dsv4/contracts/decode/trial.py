"""What a decode clause's body receives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from pytest_dsv4.contracts.attention.oracle import Attended
from pytest_dsv4.contracts.attention.trial import AttentionTrial
from pytest_dsv4.contracts.decode.cases import DecodeCase
from pytest_dsv4.contracts.metadata.oracle import Produced, tokens_of
from pytest_dsv4.contracts.metadata.trial import MetadataTrial
from pytest_dsv4.contracts.pipeline.trial import contexts_from
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.contracts.topk.trial import TopkTrial
from pytest_dsv4.core.records import DecodeMetadata
from pytest_dsv4.harness.run import graphs
from pytest_dsv4.harness.run.subject import Subject


class Replay(NamedTuple):
    step: int
    produced: Produced
    selection: Selection
    attended: Attended


class DecodeTrial:
    """Each violation names the stage that is to blame."""

    def __init__(self, case: DecodeCase, subject: Subject) -> None:
        self.case = case
        self._producer, self._selector, self._attender = subject.stages
        # A bad length or index can wedge the next stage, and a hang cannot say who caused it.
        with self._producer.answerable():
            self._contexts = contexts_from(self._producer, case.metadata)
            self._metadata = MetadataTrial(case.metadata, self._producer)
        with self._selector.answerable():
            self._topk = TopkTrial(case.topk, self._selector)
            for produced, selection in self._replays(self.steps, None):
                self._expect_selected(produced, selection)

    @property
    def steps(self) -> range:
        return range(len(self.case.metadata.steps))

    def replayed(self, steps: Iterable[int]) -> Iterator[Replay]:
        """One graph of all three stages, replayed on each of these steps."""
        steps = list(steps)
        with self._attender.answerable():
            attention = AttentionTrial(self.case.attention, self._attender)
            replays = zip(steps, self._replays(steps, attention), strict=True)
            for number, (step, (produced, selection)) in enumerate(replays, 1):
                attended = attention.consumed(0)
                selection.when = attended.when = f"replay {number}, of step {step + 1}, "
                yield Replay(step, produced, selection, attended)

    def expect_right(self, replay: Replay) -> None:
        self._expect_selected(replay.produced, replay.selection)
        with self._attender.answerable():
            replay.attended.expect_within_bound()

    def expect_same_bits(self, replay: Replay, earlier: Replay) -> None:
        how = "on this step's first replay"
        with self._producer.answerable():
            replay.produced.expect_exact()
        with self._selector.answerable():
            replay.selection.expect_same_bits(earlier.selection.out, how)
        with self._attender.answerable():
            replay.attended.expect_same_bits(earlier.attended, how)

    def expect_live_tokens_unchanged(self, replay: Replay, full: Replay) -> None:
        """Those that lead the batch, as long as they are what they were in the full one."""
        metadata = self.case.metadata
        now, before = (tokens_of(metadata.steps[r.step], 1) for r in (replay, full))
        live = next((i for i, token in enumerate(now) if token != before[i]), len(now))
        how = "with no padding in the batch"
        with self._selector.answerable():
            unchanged = torch.cat((full.selection.out[:live], replay.selection.out[live:]))
            replay.selection.expect_same_bits(unchanged, how)
        with self._attender.answerable():
            replay.attended.expect_same_bits(full.attended, how, slice(live))

    def _expect_selected(self, produced: Produced, selection: Selection) -> None:
        with self._producer.answerable():
            produced.expect_exact()
        with self._selector.answerable():
            selection.expect_exact()

    def _replays(
        self, steps: Iterable[int], attention: AttentionTrial | None
    ) -> Iterator[tuple[Produced, Selection]]:
        metadata, topk, lengths = self._metadata, self._topk, self._topk.buffers.lengths
        last = self._attender if attention else self._selector
        with self._producer.answerable():
            inputs = metadata.warm_up(self.case.metadata.steps[0])
        with self._selector.answerable():
            topk.warm_up(0)
        if attention:
            attention.warm_up(0)
        results: list[DecodeMetadata] = []

        def decode_step() -> None:
            with self._producer.answerable():
                metadata.produce_and_consume(inputs, results)
            lengths.staged.copy_(results[0].context_lens.flatten())
            lengths.publish()
            with self._selector.answerable():
                (indices,) = topk.produce_and_call()
            if attention:
                attention.buffers.indices.staged.copy_(indices)
                attention.produce_and_call()

        on_device = metadata.on_device() + topk.on_device()
        on_device += attention.on_device() if attention else []
        replay = graphs.capture(last, decode_step, on_device)
        for step in steps:
            self._prepare(step, attention)
            with last.running():
                replay()
            with self._producer.answerable():
                produced = metadata.produced(step, results[0], "replay")
            with self._selector.answerable():
                selection = topk.consumed(0)
            # A producer may give 1 for 0. Such a row selects its first score.
            selection.counts, selection.when = lengths.staged.long(), f"replay {step + 1}, "
            yield produced, selection

    def _prepare(self, step: int, attention: AttentionTrial | None) -> None:
        with self._producer.answerable():
            self._metadata.prepare(self.case.metadata.steps[step])
        with self._selector.answerable():
            self._topk.buffers.lengths.staged.copy_(self._contexts[step])
            self._topk.plan()
        self._topk.buffers.lengths.spoil()  # only the producer may supply them
        if attention:
            if lengths := attention.buffers.lengths:
                lengths.staged.copy_(self._contexts[step].clamp(max=self.case.attention.k))
            attention.plan()
