"""Calls a target with the inputs that it names."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from pytest_dsv4.core.errors import AdapterError, BadInput, Violation
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.harness.cpu.errors import CannotRepair
from pytest_dsv4.harness.run import accelerator, blame
from pytest_dsv4.harness.run.activity import Reporter

Inputs = Mapping[str, object]
Around = Callable[[], contextlib.AbstractContextManager[object]]


class Subject:
    """A loaded target, on a device."""

    def __init__(
        self, target: Target, code: Any, device: Device, reporter: Reporter | None = None
    ) -> None:
        self.target = target
        self.device = torch.device(device)
        self.code = code
        self.simulated: set[str] = set()
        self.note = ""
        """What a clause that passes has found out."""
        self.blind_spot: str | None = None
        """Set when a wrong result may be the fault of an emulation, and so proves nothing."""
        self.spoils_worker = False
        self.worked = False
        """Whether it has been called on anything but an empty batch."""
        self._reporter = reporter
        self.named = dict(target.methods)
        pairs = zip(target.stages, code.stages if target.stages else (), strict=True)
        self.stages: list[Subject] = [Subject(*pair, device, reporter) for pair in pairs]

    def start(self, inputs: Inputs, around: Around = contextlib.nullcontext) -> Instance:
        """What to call during one case, each time inside `around`. A class is built here."""
        if not inspect.isclass(self.code):
            return Instance(self, self.code, around)
        with self.running(), around():
            return Instance(self, self.call("__init__", self.code, inputs), around)

    def call(self, method: str, function: Callable[..., Any], inputs: Inputs) -> Any:
        names = self.named.get(method, ())
        try:
            return function(**{name: inputs[self.target.input_for(name)] for name in names})
        except (AdapterError, KeyboardInterrupt):
            raise
        except BaseException as problem:
            raise blame.judge(problem, self.device) from problem

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The span in which a hang or a crash is the target's. It ends when the device is idle."""
        reporter = self._reporter
        with reporter.in_target(self.target.name) if reporter else contextlib.nullcontext():
            try:
                yield
            finally:
                self._drain()

    @contextlib.contextmanager
    def answerable(self) -> Iterator[None]:
        """A violation in here is this stage's, unless an inner span has named another."""
        try:
            yield
        except Violation as violation:
            violation.stage = violation.stage or self.target.name
            raise

    def _drain(self) -> None:
        if accelerator.is_open(self.device):
            try:
                accelerator.synchronize(self.device)
            except RuntimeError as problem:
                self.spoils_worker = True
                raise blame.device_failed(problem) from None


class Instance:
    """A target made ready for one case. Call it inside `Subject.running`."""

    def __init__(self, subject: Subject, function: Callable[..., Any], around: Around) -> None:
        self._subject, self._around = subject, around
        self._function: Any = function

    def plan(self, inputs: Inputs) -> None:
        if "plan" in self._subject.named:
            with self._around():
                self._subject.call("plan", self._function.plan, inputs)

    def __call__(self, inputs: Inputs) -> Any:
        tensors = (value for value in inputs.values() if isinstance(value, torch.Tensor))
        self._subject.worked |= all(tensor.numel() for tensor in tensors)
        with self._around():
            return self._subject.call("__call__", self._function, inputs)


def repaired_interpreter() -> ModuleType:
    # Imported late: Triton reads TRITON_INTERPRET when it is first imported.
    from pytest_dsv4.harness.cpu import interpreter

    try:
        interpreter.repair()
    except CannotRepair as problem:
        raise BadInput(str(problem)) from None
    return interpreter
