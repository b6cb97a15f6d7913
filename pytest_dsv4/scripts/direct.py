"""What the worker is asked for: the parts of a script that calls the target itself."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

from pytest_dsv4.contracts import dumps
from pytest_dsv4.contracts.buffers import bytes_of
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.core.targets import Device, Target, is_in_an_adapter
from pytest_dsv4.harness.process import loading
from pytest_dsv4.harness.run.subject import Subject
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.script import Parts
from pytest_dsv4.scripts.checks import Script
from pytest_dsv4.scripts.glue import Glue
from pytest_dsv4.scripts.importing import import_lines
from pytest_dsv4.scripts.rehearsal import Rehearsal
from pytest_dsv4.scripts.source import NotPlain
from pytest_dsv4.scripts.tensors import MAX_BYTES, TensorFile

_OWN_NAMES = (
    "kernel",
    "memory",
    "result",
    "returned",
    "saved",
    "torch",
    "sys",
    "mock",
    "Path",
    "assert_right",
)


def write(
    device: Device, target: Target, case: Any, result: Result, folders: Sequence[str]
) -> Parts | None:
    """None if the check has to be replayed through the package."""
    try:
        return _write(device, target, case, result, folders)
    except NotPlain:
        return None


def _write(
    device: Device, target: Target, case: Any, result: Result, folders: Sequence[str]
) -> Parts:
    kernel, is_adapter = find_kernel(target.contract), is_in_an_adapter(target.source)
    case = dumps.expanded(kernel, case, target) if kernel else case
    # An adapter that a function made depends on that function's variables.
    if device not in ("cpu", "cuda") and result.kind in ("crash", "exception"):  # told by its words
        raise NotPlain
    if not kernel or case.conditions or (is_adapter and "<locals>" in target.code):
        raise NotPlain
    given = kernel.given(case, target.features)
    is_vast = any(role.rows_before(case) for role in given.values())
    if is_vast or sum(bytes_of(role, case) for role in given.values()) > MAX_BYTES:
        raise NotPlain
    try:
        assertions = kernel.part("assertions")
    except ModuleNotFoundError:
        raise NotPlain from None
    code, plans = loading.code_of(target), "plan" in dict(target.methods)
    imports: list[str] = []
    definitions: list[list[str]] = []
    preamble: list[str] = []
    if is_adapter:
        glue = Glue(code, absent=kernel.buffers.keys() - given.keys())
        imports, definitions, name = glue.imports, glue.definitions, code.__name__
        plans = any("def plan(" in line for lines in definitions for line in lines)
    else:
        local_names = (*assertions.assert_right.__code__.co_varnames, *kernel.buffers)
        preamble, name = import_lines(target, folders, (*_OWN_NAMES, *local_names))
    written = re.search(rf"\b({'|'.join(given)})\b", result.detail)
    watched = written[0] if written and result.kind == "stray-write" else None
    shapes, tensors = result.symptom == "shape", TensorFile(device)
    script = Script(name, inspect.isclass(code), plans, assertions, tensors, watched, shapes)
    find_clause(result.clause).body(Rehearsal(case, Subject(target, code, "cpu"), script))
    assertion, body = script.finish()
    return Parts(
        imports, [*definitions, *filter(None, [assertion])], preamble, body, tensors.content()
    )
