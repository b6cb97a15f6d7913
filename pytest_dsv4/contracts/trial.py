"""The ways of running a kernel over a case's steps: eagerly, in a graph, behind a producer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch

from pytest_dsv4.contracts import dumps, forms
from pytest_dsv4.contracts.buffers import Buffers, Tensors
from pytest_dsv4.contracts.kernel import Updates, find_kernel
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.results import expect_shapes, take_outputs
from pytest_dsv4.contracts.watching import Watch
from pytest_dsv4.core.conditions import conditions_of
from pytest_dsv4.harness.run import graphs, memory
from pytest_dsv4.harness.run.subject import Subject

CaseType = TypeVar("CaseType")
Result = TypeVar("Result")


class Trial(Generic[CaseType, Result]):
    """What the body of a kernel's clause receives.

    Each way of running yields one result for each step, valid until the next is asked for. Every
    call is guarded: a stray write is a violation, whatever the clause.
    """

    def __init__(self, case: CaseType, subject: Subject) -> None:
        kernel = find_kernel(subject.target.contract)
        assert kernel is not None
        case = dumps.expanded(kernel, case, subject.target)
        self.case, self.subject = case, subject
        self.keywords: Any = subject.target.keywords
        self.conditions, features = conditions_of(case), subject.target.features
        self._watch = watch = Watch(self.conditions, subject)
        self.buffers = buffers = Buffers(kernel, case, subject.device, features, watch.fence_of)
        self.steps = range(len(buffers.case.steps))
        self.outputs: Tensors = {}
        # As in an engine, the planned are written before a replay, and the produced inside it.
        self.planned = [name for name in buffers.roles if self._is_planned(name)]
        self._produced = [name for name in buffers.roles if name not in self.planned]
        for name in getattr(self.keywords, "clobbers", ()):
            buffers.guarded[name].scratch = True
        self._layouts: dict[str, forms.Layout] = {}
        self._chosen: dict[str, object] = {}
        self._start()

    def eager(self) -> Iterator[Result]:
        for step in self.steps:
            self.buffers.stage(step)
            yield self.again()

    def again(self) -> Result:
        """The step that was last yielded, called once more."""
        self._call()
        return self.result(self._when("step"))

    def replayed(self, late: Sequence[str] = ()) -> Iterator[Result]:
        """Capture a graph for each shape of step, then replay each step through the same buffers.

        The kernel just before the target lets its dependents start, and only then writes `late`.
        """
        captured = (step for step in self.steps if not self.buffers.kernel.eager(self.case, step))
        shapes = {step: tuple(self.buffers.sizes(step).values()) for step in captured}
        replays = {}
        for step, shape in shapes.items():
            if shape not in replays:
                self.warm_up(step, late)
                replays[shape] = self._capture(late)
        for step in self.steps:
            self.buffers.stage(step)
            if step in shapes:
                replays[shapes[step]]()
            yield self.result(self._when("replay")) if step in shapes else self.again()

    def behind_a_slow_producer(self) -> Iterator[Result]:
        """On a stream that is not the default, and is still producing the inputs."""
        for step in self.steps:
            self.warm_up(step)  # a compile would outlast the delay
            self.buffers.stage(step)
            self._call_on_a_busy_stream()
            yield self.result(self._when("step"))

    def beside_load(self) -> Iterator[Result]:
        """The staged step, as often as the conditions say, with no wait between the calls."""
        from pytest_dsv4.harness.run import load, producers  # late: they import Triton

        assert self.conditions.load
        inputs, each_calls = self._inputs(), []
        guarded = self.buffers.guarded.items()
        changing = [name for name, each in guarded if each.scratch or each.writable is not False]
        self._publish(list(self.buffers.roles))
        with self.subject.running():
            # So that the host is ahead, and each burst meets its call.
            producers.delay_stream(self.subject.device)
            for number in range(self.conditions.calls):
                self._publish(changing)
                self._target.plan(inputs)
                load.start_burst(
                    self.conditions.load, self.buffers.step + number, self.subject.device
                )
                self._take(self._target(inputs))
                each_calls.append(self.outputs)
        self._check()
        for outputs in each_calls:
            yield self._judged(outputs, self._when("step"))

    def in_two_batches(self, kept: slice) -> Callable[[int], Result]:
        """Calls batch 0, the first step, or batch 1, whose rows but `kept` are the second's."""
        staged = self.buffers.staged
        batches: list[Tensors] = []
        names = [name for name in self.buffers.kernel.row_inputs if name in staged]
        for step in (1, 0):
            self.buffers.stage(step)
            batches.insert(0, {name: staged[name].clone() for name in names})
        for name in names:
            batches[1][name][kept] = staged[name][kept]

        def call(which: int) -> Result:
            for name in names:
                staged[name].copy_(batches[which][name])
            return self.again()

        return call

    def expect_usable(self) -> None:
        """What the last eager call returned has the form that the next kernel needs."""
        forms.expect_usable(self.buffers.kernel, self._layouts, self.keywords, self._when("step"))

    def given(self, **inputs: object) -> Trial[CaseType, Result]:
        """For the calls from now on: those of these optional inputs that the target supports."""
        features = self.subject.target.features
        self._chosen.update((name, value) for name, value in inputs.items() if name in features)
        return self

    def on_rationed_memory(self) -> AbstractContextManager[None]:
        """Around the calls of a case that has a vast buffer."""
        return memory.rationed(self.subject.device)

    def on(self, case: CaseType) -> Trial[CaseType, Result]:
        """The same target, on another case."""
        return Trial(case, self.subject)

    # The parts of a step in a graph. A chain puts them in a larger one.

    def on_device(self) -> list[torch.Tensor]:
        roles, guarded = self.buffers.roles, self.buffers.guarded
        return [guarded[n].tensor for n in roles if not getattr(roles[n], "on_host", False)]

    def warm_up(self, step: int, late: Sequence[str] = ()) -> None:
        """Compile, let the target make what it makes on first use, and plan for a capture."""
        self.buffers.stage(step, for_capture=True)
        with graphs.on_side_stream(self.subject.device):
            self._publish_late(late)
            self._call()
        self._check()
        self.plan()

    def plan(self) -> None:
        """The host's share of a step, at a time when what is produced does not exist yet."""
        for name in self._produced:
            self.buffers.guarded[name].spoil()
        self._publish(self.planned)
        with self.subject.running():
            self._target.plan(self._inputs())

    def produce_and_call(self, late: Sequence[str] = ()) -> None:
        self._publish([name for name in self._produced if name not in late])
        self._publish_late(late)
        self._take(self._target(self._inputs()))

    def result(self, when: str) -> Result:
        self._check()
        return self._judged({name: output.clone() for name, output in self.outputs.items()}, when)

    def _check(self) -> None:
        self.buffers.check()
        self._watch.allocations.check()

    def _judged(self, outputs: Tensors, when: str) -> Result:
        buffers = self.buffers
        expect_shapes(buffers, outputs, when)
        buffers.keep_state(outputs)
        inputs = buffers.to_judge()
        outputs = {name: output.to(buffers.judge) for name, output in outputs.items()}
        call = Call(self.case, buffers.step, self.subject.target, inputs, outputs, when)
        result: Result = buffers.kernel.part("oracle").judge(call)
        return result

    def _start(self) -> None:
        if constants := [n for n in self.buffers.kernel.constants if n in self.buffers.roles]:
            self.buffers.stage(0)
            self._publish(constants)
        self._target = self.subject.start(self._inputs(), self._watch.over_a_call)

    def _call(self) -> None:
        self._publish(list(self.buffers.roles))
        inputs = self._inputs()
        with self.subject.running():
            self._target.plan(inputs)
            returned = self._target(inputs)
        self._layouts = forms.layouts_of(self.buffers, returned)
        self._take(returned)

    def _take(self, returned: object) -> None:
        self.outputs = take_outputs(self.buffers, returned, self.subject.target.inputs)

    def _capture(self, late: Sequence[str]) -> Callable[[], None]:
        with self._watch.allocations.captured() as note_replay:
            work = functools.partial(self.produce_and_call, late)
            graph = graphs.capture(self.subject, work, self.on_device())
        outputs = self.outputs

        def replay() -> None:
            self.plan()
            with self.subject.running(), self._watch.over_a_replay():
                graph()
            note_replay()
            self.outputs = outputs

        return replay

    def _call_on_a_busy_stream(self) -> None:
        from pytest_dsv4.harness.run import producers  # late: it imports Triton

        for buffer in self.buffers.guarded.values():
            buffer.spoil()
        with graphs.on_side_stream(self.subject.device), self.subject.running():
            producers.delay_stream(self.subject.device)
            self._publish(self.planned)
            if "plan" in self.subject.named:  # which may wait for the device
                self._target.plan(self._inputs())
                producers.delay_stream(self.subject.device)
            self.produce_and_call()

    def _inputs(self) -> dict[str, object]:
        return {**self.buffers.inputs(), **self._chosen}

    def _is_planned(self, name: str) -> bool:
        role = self.buffers.roles[name]
        planned = getattr(role, "planned", isinstance(role, Updates))
        is_constant = name in self.buffers.kernel.constants
        return is_constant or bool(planned(self.keywords) if callable(planned) else planned)

    def _publish(self, names: Sequence[str]) -> None:
        for name in names:
            self.buffers.guarded[name].publish()

    def _publish_late(self, names: Sequence[str]) -> None:
        if names:
            from pytest_dsv4.harness.run import producers  # late: it imports Triton

            producers.publish_late([self.buffers.guarded[name] for name in names])

    def _when(self, how: str) -> str:
        return f"{how} {self.buffers.step + 1}, " if how != "step" or self.steps[1:] else ""
