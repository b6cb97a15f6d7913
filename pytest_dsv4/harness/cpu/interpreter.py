"""Repairs to Triton's interpreter, so that a target is never blamed for its faults.

Import this only with TRITON_INTERPRET=1. tests/differential holds each repair to what a GPU does.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from . import (
    arguments,
    arithmetic,
    bounds,
    conversions,
    gathering,
    intrinsics,
    patching,
    reductions,
    refusing,
    syntax,
    type_caches,
)
from .arithmetic import keeping_nan, larger, of_one, of_two, smaller
from .errors import CannotRepair
from .patching import Patch, in_turn, keep, replace, wrap

launches = 0
"""How many kernels this process has interpreted."""
programs = 0
"""How many programs of them."""


@functools.cache
def repair() -> None:
    if isinstance(tl.zeros, triton.JITFunction):
        raise CannotRepair(
            "Triton was imported before the CPU lane could turn its interpreter on; "
            "set TRITON_INTERPRET=1, or drop --dsv4-in-process"
        )
    patching.apply(_table())
    # Engines ask this, and a torch with no GPU raises.
    torch.cuda.is_current_stream_capturing = lambda: False


def _table() -> dict[str, dict[str, Patch]]:
    pdl = {name: replace(intrinsics.noting(name)) for name in ("gdc_wait", "gdc_launch_dependents")}
    return {
        "triton.runtime.interpreter": {
            "TensorHandle": keep,
            "_LangPatchScope": keep,
            "interpreter_semantic": keep,
            f"{syntax.GLOBAL}?": replace(syntax),
            "_implicit_cvt": wrap(arguments.by_value),
            "_get_np_dtype": type_caches.remembering_dtypes,
            "_patch_attr": keep,
            "_patch_builtin": replace(_patch_builtins),
            "_patch_lang": wrap(_patch_once_per_launch),
            "_patch_lang_core": wrap(_patch_core),
            "_patch_lang_tensor": wrap(_patch_tensor),
        },
        "triton.runtime.interpreter.InterpreterBuilder": {
            "__getattr__?": replace(intrinsics.missing),
            "binary_op": replace(arithmetic.binary),
            "cast_impl": replace(conversions.cast),
            "create_addptr": wrap(bounds.offset),
            "create_masked_load": in_turn(wrap(gathering.load), wrap(bounds.load)),
            "create_masked_store": wrap(bounds.storing(0, 2)),
            "create_atomic_cas": wrap(bounds.storing(0)),
            "create_ashr": replace(of_two(arithmetic.shifted_right)),
            "create_atomic_rmw": in_turn(wrap(reductions.atomic), wrap(bounds.storing(1, 3))),
            "create_clampf": replace(arithmetic.clamp),
            "create_dot": replace(arithmetic.dot),
            "create_fma": replace(arithmetic.fma),
            "create_fp_to_fp": replace(conversions.convert),
            "create_frem": replace(of_two(arithmetic.remainder)),
            "create_histogram": replace(reductions.histogram),
            "create_maximumf": replace(of_two(keeping_nan(larger))),
            "create_maxnumf": replace(of_two(larger)),
            "create_minimumf": replace(of_two(keeping_nan(smaller))),
            "create_minnumf": replace(of_two(smaller)),
            "create_umulhi": replace(of_two(arithmetic.high_product)),
            **{f"create_{name}": replace(of_one(f)) for name, f in arithmetic.MATHS.items()},
            "get_all_ones_value": replace(arithmetic.all_ones),
            "get_bf16?": replace(conversions.bf16_constant),
            "unary_op": replace(arithmetic.unary),
            "set_grid_idx": wrap(_next_program),
        },
        # Overflow checks triple the time, and end in an assertion that is off outside debug mode.
        "triton.runtime.interpreter.interpreter_builder": {
            "options": functools.partial(dataclasses.replace, sanitize_overflow=False)
        },
        "triton.runtime.interpreter.InterpreterOptions": {"sanitize_overflow": keep},
        "triton.runtime.interpreter.ReduceOps": {"apply_impl": wrap(reductions.reduce)},
        "triton.runtime.interpreter.ScanOps": {"cumsum": replace(reductions.cumsum)},
        "triton.runtime.interpreter.FunctionRewriter": {"_transform_ast": wrap(syntax.rewritten)},
        "triton.runtime.interpreter.GridExecutor": {"__call__": wrap(_launch)},
        "triton.runtime.autotuner.Autotuner": {"run": wrap(_first_config)},
        "triton.runtime.jit": dict.fromkeys(
            ("mangle_type", "_normalize_ty", "type_canonicalisation_dict"), keep
        ),
        "triton.language.semantic.TritonSemantic": {
            "broadcast_impl_value": type_caches.remembering_broadcasts,
            "dot_scaled": replace(intrinsics.dot_scaled),
        },
        "triton.language.standard": dict.fromkeys(reductions.COMBINERS, keep),
        "triton.language.core.block_type": {"__init__": type_caches.remembering_blocks},
        "triton.language.core.tensor": {"__init__": type_caches.remembering_shapes},
        "triton.language.extra.libdevice": {"exp": keep},  # nothing else imports it
        "triton.language.extra": {"libdevice": intrinsics.with_maths},
        # Triton loads this package twice: as an attribute, and for `import`.
        "triton.language.extra:cuda": {"libdevice": intrinsics.with_maths, **pdl},
        "triton.language.extra.cuda": {"libdevice": intrinsics.with_maths, **pdl},
        "triton.language.extra.cuda.gdc": pdl,
    }


def _first_config(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Timing the others needs a GPU."""
    self.configs = self.configs[:1]
    return original(self, *args, **kwargs)


def _patch_core(original: Callable[..., Any], language: Any, scope: Any) -> None:
    """The interpreter's table of types lacks FNUZ, though its builder has it."""
    original(language, scope)
    others = language.dtype.to_ir

    def to_ir(dtype: Any, builder: Any) -> Any:
        return builder.get_fp8e4b8_ty() if dtype.name == "fp8e4b8" else others(dtype, builder)

    scope.set_attr(language.dtype, "to_ir", to_ir)


def _patch_tensor(original: Callable[..., Any], tensor: Any, scope: Any) -> None:
    """A loop bound is a one-element array, which NumPy 2.4 no longer turns into an int."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


# Every call of a `@triton.jit` function patches the whole language again, which is most of a
# launch's time. Once for each module's view of the language is enough.

_patched: set[int] | None = None


def _patch_once_per_launch(original: Callable[..., Any], function: Any) -> Any:
    if _patched is not None:
        if id(function.__globals__) in _patched:
            return interpreter._LangPatchScope()
        _patched.add(id(function.__globals__))
    return original(function)


def _patch_builtins(owner: Any, builder: Any, scope: Any) -> None:
    for name in _builtins_of(owner):
        if tl.core.is_builtin(member := getattr(owner, name)):  # or it is patched already
            interpreter._patch_attr(owner, name, member, builder, scope)


@functools.cache
def _builtins_of(owner: Any) -> list[str]:
    """Triton's own searches the whole module at each launch."""
    return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]


def _next_program(original: Callable[..., Any], *args: Any) -> Any:
    global programs
    programs += 1
    return original(*args)


def _launch(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    global launches, _patched
    refusing.check()
    launches += 1
    bounds.launching([*zip(executor.arg_names, args, strict=False), *kwargs.items()])
    _patched = set()
    try:
        with np.errstate(all="ignore"):  # a GPU does not warn of overflow or NaN either
            positional, named = arguments.by_annotation(executor, args, kwargs)
            return original(executor, *positional, **named)
    finally:
        _patched = None
