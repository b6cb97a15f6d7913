"""A trial that calls nothing. A clause's body runs on it, and it writes down what it would do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pytest_dsv4.contracts.kernel import Reads, Returns, Updates, Writes
from pytest_dsv4.contracts.trial import Trial
from pytest_dsv4.harness.run.bits import as_integers
from pytest_dsv4.harness.run.subject import Subject
from pytest_dsv4.report.script import indented
from pytest_dsv4.scripts.checks import Checks, Script
from pytest_dsv4.scripts.source import NotPlain, may_return


class Rehearsal(Trial[Any, Checks]):
    def __init__(self, case: Any, subject: Subject, script: Script) -> None:
        self._script = script
        super().__init__(case, subject)
        needed = subject.target.inputs | {*script.asserted_names}
        self._names = [name for name in self.buffers.roles if name in needed]
        self._clobbered = [name for name in self._names if self.buffers.guarded[name].scratch]
        self._held: dict[str, torch.Tensor | None] = {}
        """What each of the script's buffers holds, where that is known."""
        self._variables: dict[str, str] = {}
        self._results: dict[int, Checks] = {}

    def on(self, case: Any) -> Rehearsal:
        return Rehearsal(case, self.subject, self._script)

    def warm_up(self, step: int, late: Sequence[str] = ()) -> None:
        if late:  # no operator of torch's releases its dependents early
            raise NotPlain
        self.buffers.stage(step, for_capture=True)
        self._call()

    def result(self, when: str) -> Checks:
        variables = dict(self._variables)
        if returned := variables.pop("returned", None):
            (name,) = self.buffers.kernel.returnable
            given, fill = variables[name], self.buffers.guarded[name].fill
            fits = f"getattr({returned}, 'shape', None) == {given}.shape"
            self._script.add(
                f"result = {returned} if {fits} and {given}.eq({fill}).all() else {given}"
            )
            variables[name] = "result"
        self._results[self.buffers.step] = result = Checks(self, self._script, variables)
        return result

    def expect_usable(self) -> None:
        for name, role in self.buffers.kernel.returned(self.case).items():
            if form := role.form:
                variable = self._variables[name]
                dtypes = ", ".join(f"torch.{dtype}" for dtype in form.dtypes(self.keywords))
                checks = [f"assert {variable}.dtype in [{dtypes}]"]
                checks += [f"assert {variable}{'[0]' * form.rows_apart}.is_contiguous()"]
                aligned = (
                    f"assert all(row.data_ptr() % {form.alignment} == 0 for row in {variable})"
                )
                checks += [aligned] * (form.alignment > 1)
                if role.optional:
                    checks = [f"if {variable} is not None:", *indented(checks)]
                self._script.add(*checks)

    def expression(self, name: str) -> str:
        """For an input of the staged step."""
        value, role = self._inputs()[name], self.buffers.roles.get(name)
        if isinstance(value, torch.device):
            return f"torch.device({self._script.tensors.device!r})"
        if not isinstance(value, torch.Tensor) or role is None:
            return repr(value)
        whole = value.shape == self.buffers.staged[name].shape
        return name if whole else f"{name}[:{len(value)}]" if role.axes else f"{name}[0]"

    def _start(self) -> None:
        """A class is built with the first call, since a clause may set a trial aside."""

    def _call(self) -> None:
        self._script.add(*self._fill(self._names), *self._planning(), *self._calling())

    def _capture(self, late: Sequence[str]) -> Callable[[], None]:
        script = self._script
        graph = script.new_name("graph")
        if script.tensors.device not in ("cpu", "cuda"):
            raise NotPlain
        if script.tensors.device == "cuda":
            head = [f"{graph} = torch.cuda.CUDAGraph()", f"with torch.cuda.graph({graph}):"]
        else:
            on_device = ", ".join(name for name in self._names if not self._on_host(name))
            head = [f"{graph} = emulation.Graph([{on_device}])", f"with {graph}.capture():"]
        script.add(*self._fill(self._names), *self._planning(), *head)
        script.add(*indented(self._invoking(suffix=f"_of_{graph}")))
        variables = self._variables

        def replay() -> None:
            # What the graph would produce does not exist when `plan` runs.
            unborn = [n for n in self._produced if n in self.subject.named.get("plan", ())]
            script.add(*self._fill(self._names), *self._spoil(unborn), *self._planning())
            script.add(*self._fill(unborn), *self._noting(), f"{graph}.replay()")
            self._variables = variables

        return replay

    def _call_on_a_busy_stream(self) -> None:
        script, wait = self._script, "torch.cuda._sleep(10**8)"
        if script.tensors.device != "cuda":
            raise NotPlain
        script.add(*self._fill(self._names), *(f"new_{n} = {n}.clone()" for n in self._names))
        plan = self._planning()
        early = [name for name in self._names if plan and name in self.planned]
        copy = "{0}.copy_(new_{0})".format
        work = [wait, *map(copy, early), *plan] if plan else []
        work += [wait, *(copy(name) for name in self._names if name not in early), *self._calling()]
        for name, variable in self._variables.items():
            work.append(f"seen_{name} = None if {variable} is None else {variable}.clone()")
        self._variables = {name: f"seen_{name}" for name in self._variables}
        turn = [*self._spoil(self._names), "torch.cuda.synchronize()"]
        turn += ["with torch.cuda.stream(torch.cuda.Stream()):", *indented(work)]
        script.add("for _ in range(3):  # the first turn loads kernels, which waits for the GPU")
        script.add(*indented([*turn, "torch.cuda.synchronize()"]))

    def _fill(self, names: Iterable[str]) -> list[str]:
        """Make the script's buffers hold the staged step."""
        script, lines = self._script, []
        if is_first := script.trial is not self:
            script.trial, self._held = self, {}
        for name in names:
            role, staged = self.buffers.roles[name], self.buffers.staged[name]
            held, before = self._held.get(name), self._results.get(self.buffers.step - 1)
            if name not in self._held:
                lines += self._declaring(name)
            elif isinstance(role, Updates) and before:
                lines.append(f"{name}.copy_({before.kept(name)})")
            elif isinstance(role, Writes):
                lines += self._spoil([name])
            elif held is None or not as_integers(held).equal(as_integers(staged)):
                lines.append(f"{name}.copy_({script.tensors.value(name, staged)})")
            stays = isinstance(role, Reads) and name not in self._clobbered
            self._held[name] = staged.clone() if stays else None
        if is_first and script.is_class:
            lines.append(f"kernel = {script.target}({self._arguments('__init__')})")
        return lines

    def _declaring(self, name: str) -> list[str]:
        tensors, buffer, on_host = (
            self._script.tensors,
            self.buffers.guarded[name],
            self._on_host(name),
        )
        if name != self._script.watched and (literal := tensors.literal(buffer.staged, on_host)):
            return [f"{name} = {literal}"]
        whole, staged = buffer.wholes[0].clone(), buffer.staged
        layout = (tuple(staged.shape), staged.stride(), staged.storage_offset())
        if name != self._script.watched:
            return [f"{name} = {tensors.keep(name, whole.as_strided(*layout), on_host)}"]
        memory = tensors.keep(f"{name} with its margins", whole, on_host)
        return [f"memory = {memory}", f"{name} = memory.as_strided{layout}"]

    def _spoil(self, names: Iterable[str]) -> list[str]:
        fills = {name: self.buffers.guarded[name].fill for name in names}
        self._held.update(dict.fromkeys(fills))
        numbers = {n: str(v) if math.isfinite(v) else f"torch.{v}" for n, v in fills.items()}
        return [f"{name}.fill_({number})" for name, number in numbers.items()]

    def _planning(self) -> list[str]:
        return [f"kernel.plan({self._arguments('plan')})"] if self._script.plans else []

    def _calling(self) -> list[str]:
        return [*self._noting(), *self._invoking()]

    def _noting(self) -> list[str]:
        """Keep what the call may change, and the checks need as it was."""
        asserted = self._script.asserted_names
        spoilt = [name for name in self._clobbered if name in asserted]
        names = [n for n in self._names if n in spoilt or f"{n}_before" in asserted]
        names += ["memory"] * (self._script.watched in self._names)
        return [f"{name}_before = {name}.clone()" for name in names]

    def _invoking(self, suffix: str = "") -> list[str]:
        due = self.buffers.kernel.returned(self.case)
        returns = {name: role for name, role in due.items() if name not in self.buffers.roles}
        if self.buffers.kernel.returnable and may_return(self.subject.code):
            returns["returned"] = Returns(None, "integers")
        written = (n for n, role in self.buffers.roles.items() if not isinstance(role, Reads))
        self._variables = {name: name for name in written} | {n: n + suffix for n in returns}
        callee = "kernel" if self._script.is_class else self._script.target
        call, results = (
            f"{callee}({self._arguments('__call__')})",
            ", ".join(n + suffix for n in returns),
        )
        if any(role.optional for role in returns.values()):
            alone = ", ".join(["result", *["None"] * (len(returns) - 1)])
            return [
                f"result = {call}",
                f"{results} = result if isinstance(result, tuple) else ({alone})",
            ]
        return [f"{results} = {call}" if returns else call]

    def _arguments(self, method: str) -> str:
        names, input_for = self.subject.named.get(method, ()), self.subject.target.input_for
        return ", ".join(f"{name}={self.expression(input_for(name))}" for name in names)

    def _on_host(self, name: str) -> bool:
        return getattr(self.buffers.roles[name], "on_host", False)
