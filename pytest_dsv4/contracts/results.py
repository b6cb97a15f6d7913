"""Takes what a target returned, as its kernel's declaration describes it."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from pytest_dsv4.contracts.buffers import Buffers, Tensors
from pytest_dsv4.contracts.kernel import Reads, shape_of
from pytest_dsv4.core.errors import AdapterError, Violation


def take_outputs(buffers: Buffers, returned: object, named: Collection[str]) -> Tensors:
    """Copies of all that a call produced, by a target that takes `named`. It runs in the graph."""
    kernel = buffers.kernel
    tensors = by_name(buffers, returned) if kernel.returns else _instead(buffers, returned, named)
    for name, tensor in tensors.items():
        if tensor.device.type != buffers.device.type:
            raise AdapterError(f"{name} is on {tensor.device}, and the inputs are not")
    written = (name for name, role in buffers.roles.items() if not isinstance(role, Reads))
    outputs = {name: buffers.guarded[name].tensor for name in written} | tensors
    copies = {name: tensor.detach().clone() for name, tensor in outputs.items()}
    for name in tensors.keys() & buffers.guarded.keys() & {*named}:
        buffer = buffers.guarded[name]  # if it was written at all, that is the result
        copies[name] = (
            copies[name].long().where((buffer.tensor == buffer.fill).all(), buffer.tensor)
        )
    with torch.inference_mode():  # or recycled memory would pass for the next result
        for name, tensor in tensors.items():
            if not (kernel.returns[name].kept if name in kernel.returns else name in named):
                is_float = tensor.is_floating_point()
                tensor.fill_(math.nan if is_float else torch.iinfo(tensor.dtype).max)
    return copies


def expect_shapes(buffers: Buffers, outputs: Tensors, when: str) -> None:
    kernel = buffers.kernel
    for name in (*kernel.returnable, *kernel.returns):
        axes = (kernel.returns.get(name) or kernel.buffers[name]).axes
        if axes is not None and name in outputs:
            got, due = tuple(outputs[name].shape), shape_of(axes, buffers.case)
            if got != due:
                raise Violation("wrong", f"{when}{name} has shape {got}, not {due}", "shape")


def _instead(buffers: Buffers, returned: object, named: Collection[str]) -> Tensors:
    """A target that takes the buffer may return anything at all beside writing it."""
    for name in buffers.kernel.returnable:
        given = buffers.guarded[name].tensor
        if isinstance(returned, torch.Tensor) and _numbers_in(returned) == "integers":
            fits = (returned.shape, returned.device) == (given.shape, given.device)
            if name not in named or (fits and returned is not given):
                return {name: returned}
        elif name not in named and returned is not None:
            raise AdapterError(
                f"{buffers.kernel.name} targets write `{name}`, or return one tensor of integers; "
                f"this one returned {getattr(returned, 'dtype', type(returned).__name__)}"
            )
    return {}


def by_name(buffers: Buffers, returned: object) -> Tensors:
    kernel = buffers.kernel
    roles = {n: role for n, role in kernel.returned(buffers.case).items() if n not in buffers.roles}
    if not roles:
        return {}
    parts = (
        tuple(returned) if isinstance(returned, tuple | list) and len(roles) > 1 else (returned,)
    )
    given = dict(zip(roles, parts, strict=False))
    tensors = {
        name: part for name, part in given.items() if _numbers_in(part) == roles[name].numbers
    }
    absent = {name for name, role in roles.items() if role.optional and given.get(name) is None}
    if len(parts) > len(roles) or {*tensors, *absent} != roles.keys():
        due = ", then ".join(
            f"{'perhaps ' * role.optional}{name}, a tensor of {role.numbers}"
            for name, role in roles.items()
        )
        got = ", ".join(str(getattr(part, "dtype", type(part).__name__)) for part in parts)
        got = f"({got})" if parts[1:] else got
        raise AdapterError(f"{kernel.name} targets return {due}; this one returned {got}")
    return tensors


def _numbers_in(part: object) -> str | None:
    if not isinstance(part, torch.Tensor) or part.layout != torch.strided:
        return None
    if part.dtype == torch.bool or part.is_complex():
        return None
    return "floats" if part.is_floating_point() else "integers"
