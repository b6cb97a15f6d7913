"""Turns a file of saved tensors into a case: for which kernel, and with which of its rows."""

from __future__ import annotations

import functools
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_dsv4.contracts.kernel import Kernel, find_kernel
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.contracts.tensor_files import read_values
from pytest_dsv4.core.contracts import contract_names
from pytest_dsv4.core.dumps import Dump
from pytest_dsv4.core.errors import AdapterError, BadInput, NotRun
from pytest_dsv4.core.narrowing import opened_to
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.core.validation import require


def identify(device: Device, path: str, chosen: Collection[str]) -> tuple[str, Dump]:
    """The contract whose inputs the file holds. The run has targets for the `chosen`."""
    try:
        values = read_values(Path(path))
        readable = (n for n in contract_names() if find_spec(f"{__package__}.{n}.dumped"))
        kernels = list(filter(None, map(find_kernel, readable)))
        kernel = max(kernels, key=lambda each: (_likeness(each, values), each.name in chosen))
        needs = "; ".join(f"{k.name}: {', '.join(k.part('dumped').NEEDS)}" for k in kernels)
        listed = ", ".join(sorted(values)[:30]) or "none"
        require(_likeness(kernel, values)[0], f"its keys ({listed}) fit no contract. {needs}")
        dump = Dump(path, _case_of(kernel, values, None).count)
        require(
            kernel.name in chosen, f"it holds a {kernel.name} call, and no chosen target is one"
        )
    except BadInput as problem:
        raise BadInput(f"tensor file {path}: {problem}") from None
    return kernel.name, dump


def _likeness(kernel: Kernel, values: dict[str, Any]) -> tuple[float, int]:
    needs = kernel.part("dumped").NEEDS
    found = sum(any(name in values for name in need.split(" or ")) for need in needs)
    return found / len(needs), len(values.keys() & {*kernel.buffers, *kernel.fixed})


def expanded(kernel: Kernel, case: Any, target: Target | None) -> Any:
    """Any other case is left as it is. Raises `NotRun` if the target does not take this one."""
    if not isinstance(case, Dump):
        return case
    try:
        values, whole = _opened(kernel.name, case.path)
        require(whole.count == case.count, "it has changed since the case was found")
        if case.kept:
            cut = getattr(kernel.part("dumped"), "cut", _cut)
            values = cut(whole, {**values, **whole.tensors}, case.kept)
        recorded = _case_of(kernel, values, target)
    except BadInput as problem:
        raise AdapterError(f"tensor file {case.path}: {problem}") from None
    # A real call has its model's shapes, so only what the target states can stop it.
    is_refused = target and kernel.refusal(recorded, target)
    if target and is_refused and (reason := kernel.refusal(recorded, opened_to(target, recorded))):
        raise NotRun(reason)
    return recorded


def _cut(whole: Recorded, values: dict[str, Any], rows: tuple[int, ...]) -> dict[str, Any]:
    return values | whole.taking(rows, whole.by_row)


@functools.lru_cache(1)
def _opened(contract: str, path: str) -> tuple[dict[str, Any], Recorded]:
    kernel, values = find_kernel(contract), read_values(Path(path))
    assert kernel
    return values, _case_of(kernel, values, None)


def _case_of(kernel: Kernel, values: dict[str, Any], target: Target | None) -> Recorded:
    saved, reader = Saved(kernel, values, target), kernel.part("dumped")
    for names in (need.split(" or ") for need in reader.NEEDS):
        saved.need(next(filter(saved.__contains__, names), names[0]))
    recorded: Recorded = reader.case_of(saved)
    return recorded
