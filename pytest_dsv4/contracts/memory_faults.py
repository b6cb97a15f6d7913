"""Controls for the clauses that run under conditions: any reference, after one careless step.

Each answers rightly on ordinary memory, and on a GPU that has nothing else to do.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import mutants
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.harness.run import accelerator

_TILE = tl.constexpr(1024)
_PATIENCE_NANOSECONDS = tl.constexpr(100_000)


@triton.jit(do_not_specialize=["start"])
def _copy_tile(source: tl.tensor, start: tl.tensor, destination: tl.tensor) -> None:
    index = tl.arange(0, _TILE)
    tl.store(destination + index, tl.load(source + start + index))


def _last(given: Tensor) -> int:
    return sum((size - 1) * step for size, step in zip(given.shape, given.stride(), strict=True))


def _reads_past_the_end(given: Tensor) -> Tensor:
    """A last tile with no mask, whose values are dropped."""
    _copy_tile[(1,)](given, _last(given), given.new_empty(_TILE.value))
    return given


def _reads_before_the_start(given: Tensor) -> Tensor:
    """A first element that looks at its neighbour."""
    _copy_tile[(1,)](given, -1, given.new_empty(_TILE.value))
    return given


def _overruns_its_scratch(given: Tensor) -> Tensor:
    """By one element, which the allocator's rounding hides."""
    _copy_tile[(1,)](given.new_ones(_TILE.value), 0, given.new_empty(_TILE.value - 1))
    return given


def _leaves_scratch_uncleared(given: Tensor) -> Tensor:
    """It trusts a flag to be down, as the last call left it."""
    is_done = given.new_empty(1, dtype=torch.int32)
    kept = given.masked_fill(is_done != 0, 0)
    is_done.zero_()
    return kept


@triton.jit
def _meet_or_give_up(counts: tl.tensor) -> None:
    began = tl.extra.cuda.globaltimer()
    arrived = tl.atomic_add(counts, 1) + 1
    while (arrived < tl.num_programs(0)) & (
        tl.extra.cuda.globaltimer() - began < _PATIENCE_NANOSECONDS
    ):
        arrived = tl.atomic_add(counts, 0)
    if arrived < tl.num_programs(0):
        tl.store(counts + 1, 1)


def _opens_its_barrier_early(given: Tensor) -> Tensor:
    """Its blocks fill the GPU, and stop waiting for one that has yet to get an SM."""
    accelerator.require_nvidia(given.device, "its timer")
    counts, gpu = given.new_zeros(2, dtype=torch.int32), torch.cuda.get_device_properties()
    blocks = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 1024)
    _meet_or_give_up[(blocks,)](counts, num_warps=32)
    return given.masked_fill(counts[1] != 0, 0)


_FAULTS: dict[str, tuple[Callable[[Tensor], Tensor], str, Kind]] = {
    "over-read": (_reads_past_the_end, "bounds", "crash"),
    "under-read": (_reads_before_the_start, "bounds", "crash"),
    "scratch-overrun": (_overruns_its_scratch, "own-memory", "stray-write"),
    "uncleared-scratch": (_leaves_scratch_uncleared, "own-memory", "wrong"),
    "early-barrier": (_opens_its_barrier_early, "under-load", "wrong"),
}


def controls_of(reference: Any, input: str) -> list[Any]:
    """Each careless step is taken on that input."""
    right = declared(reference)
    own = {name: getattr(right.keywords, name) for name in right.stated - {"name", "path"}}
    return [
        mutants.control(right.contract, f"{right.contract}-{name}", clause, kind, **own)(
            _after(step, input, reference)
        )
        for name, (step, clause, kind) in _FAULTS.items()
    ]


def _after(step: Callable[[Tensor], Tensor], input: str, reference: Any) -> Any:
    call = reference.__call__ if inspect.isclass(reference) else reference

    def careless(*own: object, **inputs: Any) -> Any:
        return call(*own, **{**inputs, input: step(inputs[input])})

    vars(careless)["__signature__"] = inspect.signature(call)
    if inspect.isclass(reference):
        return type(reference.__name__, (reference,), {"__call__": careless})
    return careless
