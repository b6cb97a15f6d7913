"""The lines of a script as they are gathered, and the assertions that follow each call."""

from __future__ import annotations

import ast
import collections
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_dsv4.contracts.kernel import shape_of
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.report.script import indented
from pytest_dsv4.scripts.source import definition_of, lines_of, names_read_by
from pytest_dsv4.scripts.tensors import TensorFile


@dataclass
class Script:
    target: str
    """The expression that names it."""
    is_class: bool
    plans: bool
    assertions: Any
    tensors: TensorFile
    watched: str | None
    """The buffer in which a stray write was seen."""
    checks_shapes: bool
    trial: object = None
    blocks: list[list[str]] = field(default_factory=list)
    asserted: list[tuple[list[str], dict[str, str], list[ast.stmt]]] = field(default_factory=list)
    """For each use of `assert_right`: its block, its arguments, and what the case needs of it."""
    counts: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def asserted_names(self) -> list[str]:
        return list(inspect.signature(self.assertions.assert_right).parameters)

    def add(self, *lines: str) -> list[str]:
        """Returns their block, which can still grow."""
        self.blocks.append(list(lines))
        return self.blocks[-1]

    def new_name(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem]}"

    def finish(self) -> tuple[list[str], list[str]]:
        """The definition of `assert_right`, unless it is used once, and the test's body."""
        definition = []
        for block, arguments, body in self.asserted:
            if len(self.asserted) == 1:
                bound = {name: value for name, value in arguments.items() if name != value}
                block += [f"{', '.join(bound)} = {', '.join(bound.values())}"] if bound else []
                block += lines_of(*body)
            else:
                block.append(f"assert_right({', '.join(arguments.values())})")
                definition = [f"def assert_right({', '.join(arguments)}):"]
                definition += indented(lines_of(*body))
        return definition, [line for block in self.blocks for line in block]


class Checks:
    """Stands in for one call's result: each demand that is made of it becomes an assertion."""

    def __init__(self, trial: Any, script: Script, variables: dict[str, str]) -> None:
        self._trial, self._script, self._variables = trial, script, variables
        self._kept: dict[str, str] = {}
        self._block = script.add()
        returns = trial.buffers.kernel.returned(trial.case).items()
        self._shapes = {n: shape_of(role.axes, trial.case) for n, role in returns if role.axes}
        if script.checks_shapes:
            script.add(*(f"assert {variables[n]}.shape == {s}" for n, s in self._shapes.items()))
        if buffer := trial.buffers.guarded.get(script.watched):
            trial.buffers.mark_what_is_writable()
            protected = script.tensors.value("protected", buffer.protected())
            script.add(
                f"protected = {protected}.to(memory.device)",
                "now, before = (m[protected].view(torch.uint8) for m in (memory, memory_before))",
                f'assert now.equal(before), "a stray write, in or around {script.watched}"',
            )

    def kept(self, name: str) -> str:
        """The name of a copy of an output, which later calls leave alone."""
        if name not in self._kept:
            self._kept[name] = self._script.new_name(name)
            self._block.append(f"{self._kept[name]} = {self._variables[name]}.clone()")
        return self._kept[name]

    def expect_right(self) -> None:
        self.expect_ties_to(None)

    def expect_ties_to(self, rule: str | None) -> None:
        script, buffers = self._script, self._trial.buffers
        known = {**script.assertions.known(self._call()), "ties": rule}
        absent = {name for name, value in {**buffers.inputs(), **known}.items() if value is None}
        body = definition_of(script.assertions.assert_right, absent, comments=True).body
        used = [name for name in script.asserted_names if name in names_read_by(*body)]
        arguments = {name: self._argument(name, known) for name in used}
        script.asserted.append((script.add(), arguments, body))

    def expect_same_bits(self, other: Checks, how: str, rows: slice = slice(None)) -> None:
        for name, part in self._counted(other, rows).items():
            bits = f"{{}}{part}.contiguous().view(torch.uint8)".format
            message, variable = f"{name} is not what it was {how}", self._variables[name]
            self._script.add(
                f"assert {bits(variable)}.equal({bits(other.kept(name))}), {message!r}"
            )

    def _counted(self, other: Checks, rows: slice) -> dict[str, str]:
        """For each output, the subscript of what is not free. A mask covers a leading part."""
        if counted := getattr(self._script.assertions, "counted", None):
            return {
                name: f"{_leading(mask.shape)}[{self._script.tensors.value('counted', mask)}]"
                for name, mask in counted(self._call(), rows).items()
            }
        part = "" if rows == slice(None) else f"[{rows.start}::{rows.step}]"
        unpadded = {n: _leading(s) for n, s in other._shapes.items() if s != self._shapes.get(n)}
        return dict.fromkeys(self._variables, part) | unpadded

    def _call(self) -> Call:
        trial, buffers = self._trial, self._trial.buffers
        return Call(trial.case, buffers.step, trial.subject.target, buffers.staged, {}, "")

    def _argument(self, name: str, known: dict[str, object]) -> str:
        if name in known:
            value = known[name]
            is_tensor = isinstance(value, torch.Tensor)
            return self._script.tensors.value(name, value) if is_tensor else repr(value)  # type: ignore[arg-type]
        if name in getattr(self._trial.keywords, "clobbers", ()):
            return f"{name}_before"
        if name.endswith("_before"):
            return name
        return self._variables.get(name) or self._trial.expression(name)


def _leading(shape: Iterable[int]) -> str:
    return f"[{', '.join(f':{size}' for size in shape)}]"
