"""Makes a kernel of a check's source, runs it, and says how its result differs."""

import functools
import importlib.util
import tempfile
import textwrap
import zlib
from pathlib import Path

import numpy as np
import torch
import triton.language as tl

from .formats import PRECISION, fit, from_tensor, limits, torch_type, ulp
from .inputs import SIDE

SCALARS = {
    "tenth": 0.1,
    "flag": True,
    "one": 1,
    "five": 5,
    "big": 2**31 + 5,
    "wide": 70_000,
    "fine": 0.1,
}

_TEMPLATE = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def larger(x, y):
    return tl.maximum(x, y)

@triton.jit
def larger_by_branch(x, y):
    return x if x > y else y

@triton.jit
def larger_and_sum(x, total, y, more):
    return tl.where(x > y, x, y), total + more

@triton.jit
def kernel(
    A, B, C, out, tenth, flag, one, five, big, wide: tl.int64, fine: tl.float64, T: tl.constexpr
):
    row = tl.arange(0, {side})[:, None]
    column = tl.arange(0, {side})[None, :]
    at = (tl.program_id(0) * {side} + row) * {side} + column
    a = tl.load(A + at)
    b = tl.load(B + at)
    c = tl.load(C + at)
{statements}
    tl.store(out + at, {expression})
"""


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def kernel_of(source):
    """Triton reads a kernel's text from its file."""
    *statements, expression = source.replace("; ", "\n").splitlines()
    statements = textwrap.indent("\n".join(statements), "    ")
    path = Path(_folder().name, f"kernel_{zlib.crc32(source.encode())}.py")
    path.write_text(_TEMPLATE.format(side=SIDE, statements=statements, expression=expression))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernel


@functools.cache
def operands_of(draw, dtype):
    with np.errstate(all="ignore"):
        return draw(dtype, np.random.default_rng(0))


def launch(check, device, warmup=False):
    """Returns the output and the compiled kernel."""
    operands = [operand.to(device, copy=True) for operand in operands_of(check.inputs, check.dtype)]
    result = torch_type(check.result)
    # Ones, so that a store that is skipped is not taken for a zero.
    out = torch.ones(operands[0].numel() * result.itemsize, dtype=torch.uint8).view(result)
    out = out.view(operands[0].shape).to(device)
    compiled = kernel_of(check.source).run(
        *operands,
        out,
        **SCALARS,
        T=getattr(tl, check.result),
        grid=(len(out),),
        warmup=warmup,
        enable_fp_fusion=False,  # whether a product and a sum fuse is up to the compiler
    )
    return out.cpu(), compiled


@np.errstate(all="ignore")
def difference(check, out, shown=6):
    """A report of the elements that are wrong, or None."""
    operands = [from_tensor(operand) for operand in operands_of(check.inputs, check.dtype)]
    got = from_tensor(out)
    expected = fit(_by_tile(check.expect, operands), check.result)
    right = got == expected
    if check.result in PRECISION:
        if check.signed_zero:
            right &= np.signbit(got) == np.signbit(expected)
        right |= np.isnan(got) & np.isnan(expected)  # a NaN's sign and payload are not defined
        if check.ulps:
            right |= _within(got, expected, _by_tile(check.ulps, operands), check.result)
    defined = _by_tile(check.defined, operands).astype(bool)
    assert defined.mean() > 0.1, f"{check} leaves out nearly every input"
    wrong = np.argwhere(defined & ~right)
    if not len(wrong):
        return None
    lines = [f"{check}: {len(wrong)} of {defined.sum()} differ"]
    for at in map(tuple, wrong[:: -(-len(wrong) // shown)].tolist()):
        a, b, c = (operand[at] for operand in operands)
        lines.append(f"  at {at}, a={a} b={b} c={c}: got {got[at]}, expected {expected[at]}")
    return "\n".join(lines)


def _by_tile(function, operands):
    tiles = (function(*tile) for tile in zip(*operands, strict=True))
    return np.stack([np.broadcast_to(tile, (SIDE, SIDE)) for tile in tiles])


def _within(got, expected, ulps, dtype):
    """An approximation of the largest number may overflow, but one of infinity is not finite."""
    error = np.abs(got.clip(*limits(dtype)) - expected)
    close = np.isfinite(expected) & (error <= ulps * ulp(expected, dtype))
    return close & (got != expected)  # zeros of opposite signs are no approximation


def fault(check, device):
    """As `difference`, but it runs the kernel, and reports an exception too."""
    try:
        out, _ = launch(check, device)
    except Exception as problem:
        return f"{check}: raised {type(problem).__name__}: {str(problem)[-400:]}"
    return difference(check, out)
