"""What the body of a chain's clause receives. Each violation names the stage that is to blame."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.chain import Chain, Link
from pytest_dsv4.contracts.oracles import Judged
from pytest_dsv4.contracts.trial import Trial
from pytest_dsv4.harness.run import graphs
from pytest_dsv4.harness.run.subject import Subject


@dataclass(frozen=True)
class Replay:
    step: int
    results: list[tuple[Subject, Judged]]

    def expect_right(self) -> None:
        for stage, result in self.results:
            with stage.answerable():
                result.expect_right()

    def expect_same_bits(self, other: Replay, how: str, rows: slice = slice(None)) -> None:
        for (stage, result), (_, earlier) in zip(self.results, other.results, strict=True):
            with stage.answerable():
                result.expect_same_bits(earlier, how, rows)


class ChainTrial:
    """The first stage has the steps. A later one with fewer stays at its last."""

    def __init__(self, case: Any, subject: Subject) -> None:
        chain: Chain = importlib.import_module(f"{__package__}.{subject.target.contract}").CHAIN
        self.case, self._links = case, [link for link in chain.links if link.when(case)]
        self.steps = range(len(getattr(case, chain.stages[0]).steps))
        self._trials: dict[str, Trial[Any, Judged]] = {}
        self._seen: dict[tuple[str, int], Tensors] = {}
        for name, stage in zip(chain.stages, subject.stages, strict=True):
            # A bad length or index can wedge the next stage, and a hang cannot say who caused it.
            for replay in self.replayed() if self._trials else ():
                replay.expect_right()
                for earlier, trial in self._trials.items():
                    self._seen[earlier, replay.step] = {
                        output: values.clone() for output, values in trial.outputs.items()
                    }
            with stage.answerable():
                self._trials[name] = Trial(getattr(case, name), stage)

    def replayed(self, steps: Iterable[int] | None = None) -> Iterator[Replay]:
        """One graph of all the stages, replayed on each of these steps."""
        trials = list(self._trials.values())
        last = trials[-1].subject
        for trial in trials:
            with trial.subject.answerable():
                trial.warm_up(0)
        with last.answerable():
            on_device = [tensor for trial in trials for tensor in trial.on_device()]
            graph = graphs.capture(last, self._call_each, on_device)
        for trial in trials:
            trial.buffers.stage(0)
        for number, step in enumerate(self.steps if steps is None else steps, 1):
            for name, trial in self._trials.items():
                with trial.subject.answerable():
                    self._plan(name, step)
            with last.answerable(), last.running():
                graph()
            results = []
            for trial in trials:
                with trial.subject.answerable():
                    when = f"replay {number}, of step {step + 1}, "
                    results.append((trial.subject, trial.result(when)))
            yield Replay(step, results)

    def _plan(self, name: str, step: int) -> None:
        """A stage plans from what the earlier ones were seen to give on this step."""
        trial = self._trials[name]
        if (own := min(step, trial.steps[-1])) != trial.buffers.step:
            trial.buffers.stage(own)
        links = [link for link in self._links_to(name) if link.input in trial.planned]
        for link in links:
            self._feed(link, self._seen[link.source, step])
        trial.plan()
        for link in links:  # in the graph, only their producer may supply them
            trial.buffers.guarded[link.input].spoil()

    def _call_each(self) -> None:
        for name, trial in self._trials.items():
            for link in self._links_to(name):
                self._feed(link, self._trials[link.source].outputs)
                trial.buffers.guarded[link.input].publish()
            with trial.subject.answerable():
                trial.produce_and_call()

    def _links_to(self, name: str) -> list[Link]:
        given = self._trials[name].buffers.guarded
        return [link for link in self._links if link.stage == name and link.input in given]

    def _feed(self, link: Link, outputs: Tensors) -> None:
        trial = self._trials[link.stage]
        staged = trial.buffers.staged[link.input]
        values = link.convert(*(outputs[name] for name in link.output.split()), trial.case)
        staged.copy_(values.reshape(staged.shape))
