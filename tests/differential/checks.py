"""The operations of DeepSeek-V4's Triton kernels, each with what an H100 gives.

A source is the end of a kernel that has loaded the square tiles `a`, `b` and `c`, from `A + at`
and so on. `T` is the type of the result. Instructions named here are those in Triton's PTX.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import torch

from . import inputs
from .formats import (
    BOOL,
    FLOATS,
    FP8,
    INTEGERS,
    PRECISION,
    SIGNED,
    UNSIGNED,
    fit,
    limits,
    smallest_normal,
    whole,
    width,
)
from .inputs import SIDE

NUMBERS = INTEGERS + FLOATS
FP32, INT32 = ("float32",), ("int32",)
COMMON = ("int32", "int64", "bfloat16", "float32")


@dataclasses.dataclass(frozen=True)
class Check:
    source: str
    dtype: str
    result: str
    expect: Callable
    """From one tile of each operand to the exact result, which is then fitted to its type."""
    inputs: Callable = inputs.extreme
    defined: Callable = lambda a, b, c: True
    ulps: Callable | None = None
    """For an approximate instruction: its published bound, and one more for our own rounding."""
    signed_zero: bool = True

    def __str__(self):
        return f"`{self.source}` on {self.dtype} to {self.result}"


def each(dtypes, source, expect, result=None, **options):
    return [Check(source, dtype, result or dtype, expect, **options) for dtype in dtypes]


def of_a(function):
    return lambda a, b, c: function(a)


def of_both(function):
    return lambda a, b, c: function(a, b)


def in_torch(name):
    return lambda a, *_: getattr(torch, name)(torch.from_numpy(a)).numpy()


def bound(ulps):
    return lambda a, b, c: ulps + 1


def is_nan(a):
    return a != a


def flushed(a):
    """`.ftz`"""
    return np.where(np.abs(a) < smallest_normal("float32"), a * 0, a)


def not_subnormal(a, *_):
    return (flushed(a) == a) | is_nan(a)


def casts():
    for dtype in BOOL + NUMBERS + FP8:
        for result in BOOL + NUMBERS + FP8:
            others = {dtype, result} - {*FP8}
            # The compiler converts FP8 only to and from the floats of 16 and 32 bits.
            if dtype != result and (len(others) == 2 or others & {*FLOATS[:3]}):
                yield _cast(dtype, result)
    for result in FLOATS[:2]:
        yield from each(
            FP32,
            "a.to(T, fp_downcast_rounding='rtz')",
            lambda a, b, c, result=result: np.where(
                np.isinf(a), a, fit(a.clip(*limits(result)), result, np.trunc)
            ),
            result,
            inputs=inputs.boundaries,
        )
    for result in ("bfloat16", "float8e4nv", "int32"):  # a store casts by itself
        yield dataclasses.replace(_cast("float32", result), source="a")
    for dtype in FLOATS + FP8:
        bits = f"uint{width(dtype)}"
        sign = 2 ** (width(dtype) - 1)
        source = f"(a.to(tl.{bits}, bitcast=True) ^ {sign}).to(a.dtype, bitcast=True)"
        yield Check(
            source,
            dtype,
            "float32" if dtype in FP8 else dtype,
            of_a(operator.neg),
            inputs.boundaries,
        )


def _cast(dtype, result):
    check = Check("a.to(T)", dtype, result, lambda a, b, c: a, inputs.boundaries)
    if result in BOOL:
        return dataclasses.replace(check, expect=lambda a, b, c: a != 0)
    if dtype in FLOATS and result in INTEGERS:
        convert = np.frompyfunc(lambda value: _to_integer(value, dtype, result), 1, 1)
        return dataclasses.replace(check, expect=of_a(convert))
    if (dtype, result) == ("float8e5", "bfloat16"):  # the compiler's shifts make the rest finite
        return dataclasses.replace(check, defined=of_a(np.isfinite))
    return check


def _to_integer(value, dtype, result):
    """`cvt.rzi` saturates. It has no form for 8 bits, which are the low half of 16."""
    if math.isnan(value):
        return 2 ** (max(width(result), 16) - 1) if 64 in (width(dtype), width(result)) else 0
    lowest, highest = limits(result.replace("int8", "int16"))
    return int(min(max(value, lowest), highest))


def arithmetic():
    for symbol, function in (("+", operator.add), ("-", operator.sub), ("*", operator.mul)):
        yield from each(BOOL + NUMBERS, f"a {symbol} b", of_both(function))
    for symbol, function in (("&", operator.and_), ("|", operator.or_), ("^", operator.xor)):
        yield from each(BOOL + INTEGERS, f"a {symbol} b", of_both(function))
    yield from each(BOOL + INTEGERS, "~a", of_a(operator.invert))
    # Before Triton 3.9 this is `0 - a`, so the sign of a zero depends on the release.
    yield from each(NUMBERS, "-a", of_a(operator.neg), signed_zero=False)
    yield from each(NUMBERS, "tl.abs(a)", of_a(abs))
    yield from each(INTEGERS, "a << b", of_both(operator.lshift), inputs=inputs.shifts)
    yield from each(INTEGERS, "a >> b", of_both(operator.rshift), inputs=inputs.shifts)
    for dtype in ("int32", "uint32", "int64", "uint64"):
        size = 2 ** width(dtype)
        high = of_both(lambda a, b, size=size: (a % size) * (b % size) // size)
        yield Check("tl.umulhi(a, b)", dtype, dtype, high)
    for dtype in FLOATS:
        unfused = of_both(lambda a, b, dtype=dtype: fit(a * b, dtype) - a)
        yield Check("a * b - a", dtype, dtype, unfused)
        yield Check("tl.fma(a, b, c)", dtype, dtype, _fma, inputs.cancelling, signed_zero=False)


def _fma(a, b, c):
    def exactly(x, y, z):
        if math.isfinite(x) and math.isfinite(y):
            return Fraction(x) * Fraction(y) + Fraction(z) if math.isfinite(z) else z
        return x * y + z

    return np.frompyfunc(exactly, 3, 1)(a, b, c)


def division():
    def quotient(a, b):
        """As in C: towards zero."""
        return abs(a) // np.maximum(abs(b), 1) * np.where((a < 0) == (b < 0), 1, -1).astype(object)

    for dtype in INTEGERS:
        # Division by zero is undefined, and so is one that overflows.
        defined = of_both(lambda a, b, t=dtype: (b != 0) & ((a != limits(t)[0]) | (b != -1)))
        yield Check("a // b", dtype, dtype, of_both(quotient), defined=defined)
        remainder = of_both(lambda a, b: a - quotient(a, b) * b)
        yield Check("a % b", dtype, dtype, remainder, defined=defined)
    ceiling = of_a(lambda a: quotient(a + 6, a * 0 + 7))
    yield from each(SIGNED[2:], "tl.cdiv(a, 7)", ceiling, inputs=inputs.ordinary)
    divide = of_both(np.divide)
    yield from each(FLOATS[:3], "a / b", divide, "float32", ulps=bound(2))  # `div.full`
    yield from each(FLOATS[3:], "a / b", divide)
    yield from each(FP32, "tl.div_rn(a, b)", divide)
    as_floats = of_both(lambda a, b: fit(a, "float32") / fit(b, "float32"))
    yield from each(INT32, "a / b", as_floats, "float32", ulps=bound(2))

    def float_remainder(a, b, c):
        """Not C's `fmod`: the quotient is rounded first."""
        return np.where(np.isinf(b), a, _fma(-np.trunc(fit(a / b, "float32")), b, a))

    yield from each(FP32, "a % b", float_remainder, signed_zero=False)


def comparisons():
    symbols = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
    source = " | ".join(f"((a {symbol} b).to(T) << {bit})" for bit, symbol in enumerate(symbols))

    def as_bits(a, b, c):
        return sum(
            getattr(operator, name)(a, b) << bit for bit, name in enumerate(symbols.values())
        )

    yield from each(BOOL + NUMBERS, source, as_bits, "int32")
    for name, function in (("maximum", _larger), ("minimum", _smaller)):
        yield from each(NUMBERS, f"tl.{name}(a, b)", of_both(function))
        yield from each(
            FLOATS,
            f"tl.{name}(a, b, propagate_nan=tl.PropagateNan.ALL)",
            of_both(lambda a, b, f=function: np.where(is_nan(a) | is_nan(b), math.nan, f(a, b))),
        )
    ordered = of_both(lambda a, b: b < 3)  # crossed or NaN limits are undefined
    clamped = of_both(lambda a, b: _smaller(_larger(a, b), np.full_like(a, 3)))
    yield from each(FLOATS, "tl.clamp(a, b, 3.0)", clamped, defined=ordered)
    clipped = of_a(lambda a: a.clip(-448, 448))
    symmetric = "tl.clamp(a, -448.0, 448.0)"  # Triton 3.6 cannot compile it on fp64
    # `min.xorsign.abs` gives a NaN the limit of its own sign, and that sign is not defined.
    yield from each(FLOATS[:3], symmetric, clipped, defined=of_a(lambda a: ~is_nan(a)))
    yield from each(FLOATS[:3], f"tl.abs({symmetric})", of_a(lambda a: np.fmin(abs(a), 448)))
    yield from each(FLOATS[:3], f"{symmetric[:-1]}, propagate_nan=tl.PropagateNan.ALL)", clipped)
    chosen = of_both(lambda a, b: np.where(np.arange(SIDE) % 3 == 0, a, b))
    yield from each(BOOL + NUMBERS, "tl.where(column % 3 == 0, a, b)", chosen)


def _larger(a, b):
    """`max` skips NaN, and puts +0 above -0."""
    return np.where(is_nan(b) | (a > b) | ((a == b) & np.signbit(b.astype(float))), a, b)


def _smaller(a, b):
    return -_larger(-a, -b)


def maths():
    def approximate(name, ulps, module="tl", **options):
        source = f"{module}.{name}(a)"
        return each(FP32, source, options.pop("expect", in_torch(name)), ulps=ulps, **options)

    def flushing(name):
        return of_a(lambda a: in_torch(name)(flushed(a)))

    # `ex2.approx` of `a * log2(e)`. Rounding the constant and the product costs 2|a| ulps.
    # Past 104 the result is zero or infinite.
    exp_ulps = of_a(lambda a: 3 + 2 * np.fmin(abs(a), 104))
    yield from approximate("exp", exp_ulps)
    for module in ("tl", "libdevice"):
        exp2 = of_a(lambda a: flushed(in_torch("exp2")(a)))
        yield from approximate("exp2", bound(2), module, expect=exp2)
        for name in ("sqrt", "rsqrt"):
            yield from approximate(name, bound(2), module, expect=flushing(name))
        for name in ("log", "log2"):
            yield from approximate(name, bound(1), module)
    # These flush subnormals in some of their steps, so what they make of one is not documented.
    for name in ("sin", "cos", "erf"):
        yield from approximate(name, bound(2), defined=not_subnormal)
    for name in ("expm1", "log1p", "tanh"):
        options = {"defined": not_subnormal, "signed_zero": False}
        yield from approximate(name, bound(2), "libdevice", **options)
    yield from approximate("exp", bound(2), "libdevice")
    for name in ("floor", "ceil"):
        yield from each(FP32, f"tl.{name}(a)", flushing(name))
        yield from each(FLOATS[3:], f"tl.{name}(a)", in_torch(name))
    for name in ("exp", "exp2", "log", "log2", "sqrt"):
        yield from each(FLOATS[3:], f"tl.{name}(a)", in_torch(name), ulps=bound(2))
    yield from each(FP32, "tl.sqrt_rn(a)", in_torch("sqrt"))
    yield from each(FLOATS[2:], "libdevice.rint(a)", in_torch("round"), inputs=inputs.boundaries)
    # The exponential's error, then a sum and a division.
    options = {"inputs": inputs.ordinary, "ulps": of_a(lambda a: 2 * (3 + 2 * abs(a)) + 4)}
    yield from each(FP32, "tl.sigmoid(a)", in_torch("sigmoid"), **options)
    # Above and below the line: a difference, an exponential; and a sum of `SIDE` terms.
    options["ulps"] = of_a(lambda a: 4 * (3 + 3 * np.ptp(a)) + SIDE)
    softmax = of_a(lambda a: torch.from_numpy(a).softmax(0).numpy())
    yield from each(FP32, "tl.softmax(a)", softmax, **options)
    # A power-of-two scale, as the caches compute it.
    scale = of_a(lambda a: np.exp2(np.ceil(np.log2(abs(a) + 1))))
    yield from each(FP32, "tl.exp2(tl.ceil(tl.log2(tl.abs(a) + 1)))", scale, inputs=inputs.small)


def reductions():
    def widened(dtype):
        return "int32" if width(dtype) < 32 and dtype not in PRECISION else dtype

    def folded(function):
        def fold(a, *_):
            while a.shape[1] > 1:
                a = function(a[:, ::2], a[:, 1::2])
            return a

        return fold

    sums, rows = {"inputs": inputs.summands}, {"inputs": inputs.rows}
    for dtype in BOOL + NUMBERS:
        result = widened(dtype)
        yield Check("tl.sum(a, 1)[:, None]", dtype, result, folded(operator.add), **sums)
        yield Check("tl.cumsum(a, 1)", dtype, result, of_a(lambda a: a.cumsum(1)), **sums)
        yield Check("tl.max(a, 1)[:, None]", dtype, dtype, folded(_larger), **rows)
        yield Check("tl.min(a, 1, keep_dims=True)", dtype, dtype, folded(_smaller), **rows)
    yield from each(COMMON, "tl.sum(a, 0, keep_dims=True)", of_a(lambda a: a.sum(0)), **sums)
    yield from each(SIGNED[2:] + UNSIGNED[2:], "tl.sum(a)", of_a(lambda a: np.array([a.sum()])))
    backwards = of_a(lambda a: a[::-1].cumsum(0)[::-1])
    yield from each(COMMON, "tl.cumsum(a, 0, reverse=True)", backwards, **sums)
    yield from each(COMMON, "tl.max(a)", of_a(lambda a: folded(_larger)(a.reshape(1, -1))))
    yield from each(INT32, "tl.xor_sum(a, 1)[:, None]", folded(operator.xor))
    yield from each(INT32, "tl.reduce_or(a, 1)[:, None]", folded(operator.or_))
    few = {"inputs": inputs.small}
    yield from each(FP32, "tl.reduce(a, 1, larger)[:, None]", folded(_larger), **few)
    yield from each(INT32, "tl.reduce(a, 1, larger_by_branch)[:, None]", folded(np.maximum), **few)
    columns = of_a(lambda a: a.max(0))
    yield from each(INT32, "tl.reduce(a, 0, larger, keep_dims=True)", columns, **few)
    for at, function in enumerate((np.maximum, operator.add)):
        source = f"tl.reduce((a, a), 1, larger_and_sum)[{at}][:, None]"
        yield from each(INT32, source, folded(function), **few)
    running = of_a(lambda a: np.maximum.accumulate(a, 1))
    yield from each(INT32, "tl.associative_scan(a, 1, larger)", running, **few)

    # With a NaN in a row the winner depends on the order of comparison, which is the compiler's.
    no_nan = of_a(lambda a: ~is_nan(a).any(1, keepdims=True))
    for name, best in (("max", np.argmax), ("min", np.argmin)):
        index = of_a(lambda a, best=best: best(a, 1)[:, None])
        yield from each(
            NUMBERS, f"tl.arg{name}(a, 1)[:, None]", index, "int32", defined=no_nan, **rows
        )
        in_range = f"i = tl.arg{name}(a, 1)[:, None]; (i >= 0) & (i < {SIDE})"
        yield from each(FLOATS, in_range, lambda a, b, c: True, "int1", **rows)
    largest = {"defined": no_nan, "signed_zero": False, **rows}
    source = "value, i = tl.max(a, 1, return_indices=True); value[:, None]"
    yield from each(COMMON, source, folded(_larger), **largest)
    source = "tl.gather(a, tl.argmax(a, 1, tie_break_left=False)[:, None], 1)"  # any of a tie
    yield from each(COMMON, source, folded(_larger), **largest)

    # Sorting compares, so NaN has no place in it, and the zeros have no order.
    ordinary = {"inputs": inputs.ordinary}
    yield from each(COMMON, "tl.sort(a)", of_a(np.sort), **ordinary)
    descending = of_a(lambda a: np.sort(a)[:, ::-1])
    yield from each(("uint64", "float32"), "tl.sort(a, descending=True)", descending, **ordinary)
    best_half = of_a(lambda a: np.sort(a)[:, : SIDE // 2 - 1 : -1].repeat(2, 1))
    source = f"best = tl.topk(a, {SIDE // 2}); tl.interleave(best, best)"
    yield from each(COMMON, source, best_half, **ordinary)

    def counted(keep):
        def count(a, b, c):
            kept = torch.from_numpy(a.astype(np.int64)).flatten()[keep]
            return kept.bincount(minlength=256)[:256].numpy().repeat(4).reshape(SIDE, SIDE)

        return count

    # Not a reshape of `a`, which the compiler reorders under a histogram, and leaves the mask.
    flat = f"tl.load(A + tl.arange(0, {SIDE * SIDE}))"
    spread = f"tl.reshape(tl.broadcast_to(counts[:, None], 256, 4), {SIDE}, {SIDE})"
    for mask, keep in (("None", slice(None)), (f"tl.arange(0, {SIDE * SIDE}) < 700", slice(700))):
        source = f"counts = tl.histogram({flat}, 256, mask={mask}); {spread}"
        yield from each(INT32, source, counted(keep), inputs=inputs.bins)


def products():
    exact = {"inputs": inputs.small, "signed_zero": False}
    product = of_both(np.dot)
    yield from each(FLOATS[:3] + FP8, "tl.dot(a, b)", product, "float32", **exact)
    yield from each(("int8",), "tl.dot(a, b)", product, "int32")
    source = "tl.dot(a, tl.trans(b), c.to(T))"
    yield from each(FLOATS[:3], source, lambda a, b, c: a @ b.T + c, "float32", **exact)
    exact["inputs"] = inputs.past_tf32
    yield from each(FP32, "tl.dot(a, b, input_precision='ieee')", product, **exact)
    # By default `mma` reads the leading 11 bits of each operand.
    in_tf32 = of_both(lambda a, b: np.trunc(a * 2**10) / 2**10 @ b)
    yield from each(FP32, "tl.dot(a, b)", in_tf32, **exact)
    # Each finite FP8 value, times one.
    source = "tl.dot(a, (row == column).to(tl.float32).to(a.dtype))"
    finite = of_a(lambda a: np.isfinite(a).all(1, keepdims=True))
    options = {"inputs": inputs.boundaries, "defined": finite, "signed_zero": False}
    yield from each(FP8, source, lambda a, b, c: a, "float32", **options)


def layouts():
    moved = ("uint8", "int64", "bfloat16", "float32")
    halves = f"x, y = tl.split(tl.reshape(a, {SIDE}, {SIDE // 2}, 2))"
    swapped = of_a(lambda a: a[:, np.arange(SIDE) ^ 1])
    yield from each(moved, f"{halves}; tl.interleave(y, x)", swapped)
    yield from each(moved, f"{halves}; tl.reshape(tl.join(y, x), {SIDE}, {SIDE})", swapped)
    yield from each(moved, "tl.trans(a)", of_a(np.transpose))
    yield from each(moved, "tl.flip(a, 1)", of_a(lambda a: a[:, ::-1]))
    shuffled = (np.arange(SIDE)[:, None] + 5 * np.arange(SIDE)) % SIDE
    gathered = of_a(lambda a: np.take_along_axis(a, shuffled, 1))
    yield from each(moved, f"tl.gather(a, (row + 5 * column) % {SIDE}, 1)", gathered)
    permuted = of_a(lambda a: a.reshape(4, 8, SIDE).transpose(2, 0, 1).reshape(SIDE, SIDE))
    source = f"tl.reshape(tl.permute(tl.reshape(a, 4, 8, {SIDE}), 2, 0, 1), {SIDE}, {SIDE})"
    yield from each(COMMON, source, permuted)


def memory():
    for dtypes, other, value in (
        (BOOL + INTEGERS, "1", 1),
        (FLOATS, "-float('inf')", -math.inf),
        (FLOATS + FP8, "1.5", 1.5),
    ):
        masked = of_a(lambda a, value=value: np.where(np.arange(SIDE) < 5, a, value))
        draw = inputs.boundaries
        yield from each(dtypes, f"tl.load(A + at, column < 5, {other})", masked, inputs=draw)
    reread = "tl.debug_barrier(); tl.load(A + at)"
    stored = of_both(lambda a, b: np.where(np.arange(SIDE) < 5, b, a))
    yield from each(
        COMMON, f"tl.debug_barrier(); tl.store(A + at, b, column < 5); {reread}", stored
    )
    source = "tl.load(A.to(tl.int64).to(tl.pointer_type(tl.uint8)) + 4 * at + 1)"
    yield from each(INT32, source, of_a(lambda a: a >> 8), "uint8")
    yield from each(COMMON, "tl.load(B + 4 + (at - 4).to(tl.int64))", lambda a, b, c: b)

    atomics = {
        "add": (operator.add, ("int32", "int64", "float16", "float32")),
        "max": (_larger, ("int32", "uint32", "float32")),
        "min": (_smaller, ("int32", "uint32", "float32")),
        "or": (operator.or_, ("int32", "int64")),
        "xchg": (lambda a, b: b, ("int32", "int64", "float32")),
    }
    ordinary = {"inputs": inputs.ordinary}  # `atom.add.f32` flushes, and the rest compare bits
    for name, (function, dtypes) in atomics.items():
        source = f"tl.debug_barrier(); tl.atomic_{name}(A + at, b); {reread}"
        yield from each(dtypes, source, of_both(function), **ordinary)
    yield from each(("int32", "float32"), "tl.atomic_add(A + at, b)", lambda a, b, c: a, **ordinary)
    source = (
        f"tl.debug_barrier(); tl.atomic_add(A + row * {SIDE} + 0 * at, b, column > 0); {reread}"
    )
    yield from each(
        ("int32", "float32"),
        source,
        of_both(lambda a, b: a + (np.arange(SIDE) == 0) * b[:, 1:].sum(1, keepdims=True)),
        inputs=inputs.small,
    )


def scalars():
    """Constants, the arguments in `kernels.SCALARS`, and promotion."""
    tenth = float(np.float32(0.1))
    for dtype in FLOATS:
        yield Check("tl.full(a.shape, 0.3, T)", dtype, dtype, lambda a, b, c: 0.3)
        # A literal takes the tensor's type, and an argument is fp32.
        literal = of_a(lambda a, dtype=dtype: fit(a * fit(np.array(0.1), dtype), dtype))
        yield Check("a * 0.1", dtype, "float64", literal)
        wider = max(dtype, "float32", key=width)
        yield Check("a * tenth", dtype, wider, of_a(lambda a: a * tenth))
    yield from each(NUMBERS, "a + tl.zeros_like(a) + 1", of_a(lambda a: a + 1))
    yield from each(FP32, "tenth.to(tl.float64)", lambda a, b, c: tenth, "float64")
    yield from each(FP32, "fine", lambda a, b, c: 0.1, "float64")
    yield from each(INT32, "tl.where(flag, a, b)", lambda a, b, c: a)
    yield from each(INT32, "a + big * big", of_a(lambda a: a + (2**31 + 5) ** 2), "int64")
    yield from each(INT32, "a + wide * wide", of_a(lambda a: a + 70_000**2), "int64")
    yield from each(INT32, "tl.num_programs(0) * five", lambda a, b, c: 5, inputs=inputs.small)
    both = of_both(lambda a, b: (a > 0) & (b.max() > 0))
    yield from each(COMMON, "(a > 0) & (tl.max(b) > 0)", both, "int1", inputs=inputs.ordinary)
    yield from each(
        INT32, "a.to(tl.uint32) > b", of_both(lambda a, b: a % 2**32 > b % 2**32), "int1"
    )
    yield from each(
        INT32, "a.to(tl.int8) + b.to(tl.int64)", of_both(lambda a, b: fit(a, "int8") + b), "int64"
    )
    source = "n = b.to(tl.uint32); shifted = a >> (n & 7); shifted.to(T) + n.to(T)"
    mixed = of_both(lambda a, b: (a >> (b & 7)) % 2**32 + b % 2**32)
    yield from each(INT32, source, mixed, "int64")
    source = "x, y = tl.split(tl.load(A + tl.arange(0, 2))); (x * y).to(T)"  # no dimensions left
    corner = of_a(lambda a: int(a[0, 0] * a[0, 1]))
    yield from each(FLOATS, source, corner, "int32", inputs=inputs.small)
    yield from each(INT32, "(a > 0) * b", of_both(lambda a, b: whole(a > 0) * b))


def syntax():
    """Python's own words, which mean something else to the compiler."""
    yield from each(BOOL, "a and b", of_both(operator.and_))
    yield from each(BOOL, "a or (b and c)", lambda a, b, c: a | b & c)
    yield from each(BOOL, "not a", of_a(operator.invert))
    yield from each(BOOL, "(T == tl.int1 and a) or (T != tl.int1 and b)", lambda a, b, c: a)
    yield from each(BOOL, "one and a", lambda a, b, c: a)
    yield from each(COMMON, "max(a, b)", of_both(_larger))
    yield from each(COMMON, "min(a, b)", of_both(_smaller))
    for loop, term, total in (
        ("range(five)", "i", 10),
        ("range(-3, 0)", "i // 2 + i % 2", -4),
        ("tl.range(five, 0, -2, num_stages=1)", "i.to(tl.int64)", 9),
        ("range(wide, wide + 1)", "i * i", 70_000**2),
        ("tl.static_range(-3, 0)", "i // 2", -4),
    ):
        source = f"for i in {loop}:\n    a += {term}\na"
        yield from each(("int64",), source, of_a(lambda a, total=total: a + total))


GROUPS = (
    casts,
    arithmetic,
    division,
    comparisons,
    maths,
    reductions,
    products,
    layouts,
    memory,
    scalars,
    syntax,
)
CHECKS = {group.__name__: list(group()) for group in GROUPS}
