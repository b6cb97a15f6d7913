"""Tells a fault of the code under test from a set-up that is broken, or that asks to be skipped."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from types import ModuleType

import torch

from pytest_dsv4.core.errors import AdapterError, BadInput, NotRun, Violation, summarise
from pytest_dsv4.harness.cpu.errors import OutOfBounds, Unsupported

# By name, since the worker does not import pytest.
_SKIPS = ("Skipped", "XFailed", "SkipTest")
_OF_THE_SET_UP = (
    *(AdapterError, BadInput, ImportError, SyntaxError),
    *(OSError, MemoryError, torch.OutOfMemoryError),
)
_BUILDERS = (
    "/subprocess.py",
    "/torch/utils/cpp_extension.py",
    "/triton/runtime/build.py",
    "/sglang/kernels/jit/utils/deps.py",
)
_NO_KERNEL_FOR_THE_DEVICE = re.compile(r"Could not run '.+' with arguments from the '\w+' backend")
_NOT_BUILT_FOR_THIS_GPU = re.compile(
    "no kernel image is available|driver version is insufficient|an unsupported toolchain"
)
NO_MEMORY = re.compile("can't allocate memory|MemoryError|out of memory")
# Of an operator, and of a Python function. Either way its body never ran.
_OTHER_SIGNATURE = re.compile(
    r"\w+::\w+\(\) (expected at most|is missing value|Expected a value of)"
    r"|\(\) (got an unexpected keyword|missing \d+ required|takes [\w ]+ positional arg)"
)


def judge(problem: BaseException, device: torch.device) -> Exception:
    """What an exception from a target comes to."""
    chain = list(_causes(problem))
    if isinstance(chain[-1], NotRun | Unsupported):
        return NotRun(str(chain[-1]))
    if isinstance(outside := chain[-1], OutOfBounds):
        if outside.is_store:
            return Violation("stray-write", str(outside), f"writes-{outside.argument}")
        return Violation("crash", str(outside), f"reads-{outside.argument}")
    if reason := skip_reason(problem):
        return NotRun(reason)
    if device.type == "cpu" and (reason := _needs_gpu(chain[-1])):
        return NotRun(reason)
    # Raised by the glue's own line: a wrong name or signature, so the kernel never ran.
    in_glue = len(traceback.extract_tb(problem.__traceback__)) <= 2
    misspelt = in_glue and isinstance(problem, NameError | AttributeError | TypeError)
    if misspelt or any(map(_is_of_the_set_up, chain)):
        return AdapterError(summarise(_shown(problem)))
    return raised(problem)


def raised(problem: BaseException) -> Violation:
    shown = _shown(problem)
    return Violation("exception", summarise(shown), type(shown).__name__)


def device_failed(problem: RuntimeError) -> Exception:
    """What an error that the GPU reports after a call comes to."""
    seen = str(problem).splitlines()[0]
    if _NOT_BUILT_FOR_THIS_GPU.search(seen):
        return AdapterError(seen)
    return Violation("crash", seen, "crash")


def skip_reason(problem: BaseException) -> str | None:
    """For `pytest.skip`, `importorskip`, `xfail` and unittest's `SkipTest`."""
    if any(cls.__name__ in _SKIPS for cls in type(problem).__mro__):
        return f"skipped: {str(problem).strip()[:500] or 'no reason was given'}"
    return None


def _causes(problem: BaseException | None) -> Iterator[BaseException]:
    while problem is not None:
        yield problem
        problem = problem.__cause__


def _shown(problem: BaseException) -> BaseException:
    """Triton's interpreter wraps an exception once for each function that it leaves."""
    chain = list(_causes(problem))
    return next(c for c in chain if type(c).__name__ != "InterpreterError" or c is chain[-1])


def _is_of_the_set_up(problem: BaseException) -> bool:
    frames = traceback.extract_tb(problem.__traceback__)
    refusals = (_NO_KERNEL_FOR_THE_DEVICE, _NOT_BUILT_FOR_THIS_GPU, _OTHER_SIGNATURE, NO_MEMORY)
    return (
        isinstance(problem, _OF_THE_SET_UP)
        # An operator that was never registered is one too: `torch.ops._C` is a module.
        or (isinstance(problem, AttributeError) and isinstance(problem.obj, ModuleType))
        or any(f.name == "<module>" and not f.filename.startswith("<") for f in frames)
        or any(frame.filename.endswith(_BUILDERS) for frame in frames)
        or any(refusal.search(str(problem)) for refusal in refusals)
    )


def _needs_gpu(problem: BaseException) -> str | None:
    frames = traceback.extract_tb(problem.__traceback__)
    file = frames[-1].filename if frames else ""
    if isinstance(problem, NotImplementedError) and "/triton/" in file:
        return f"Triton's interpreter cannot run this kernel: {problem}"
    elsewhere = _NO_KERNEL_FOR_THE_DEVICE.search(str(problem))
    if elsewhere or "/torch/cuda/" in file:
        why = elsewhere[0] if elsewhere else problem
        return f"the target needs a GPU ({why}); declare devices=('cuda',)"
    return None
