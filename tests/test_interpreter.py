"""Each repair to Triton's interpreter, against torch."""

import importlib
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.errors import InterpreterError

from pytest_dsv4.harness.cpu import intrinsics
from pytest_dsv4.harness.cpu.errors import Unsupported

pytestmark = pytest.mark.usefixtures("interpreter")


def apply(step, a, b, like):
    @triton.jit
    def kernel(a, b, out, STEP: tl.constexpr):
        index = tl.arange(0, 256)
        tl.store(out + index, STEP(tl.load(a + index), tl.load(b + index)))

    out = torch.empty_like(like)
    kernel[(1,)](a, b, out, step)
    return out


def normal(seed, dtype=torch.float32):
    return torch.randn(256, generator=torch.Generator().manual_seed(seed)).to(dtype)


def square(values):
    return values.float().view(16, 16)


A, B = normal(0), normal(1)
A16, B16 = A.bfloat16(), B.bfloat16()
SMALL = (A * 3).round().bfloat16()  # sums of these are exact in any order
WITH_NAN = A.where(A > 0, math.nan)
INTEGERS = torch.arange(2, 258, dtype=torch.int32)
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)

REPAIRS = {
    "fp32 to bf16 rounds": (lambda a, b: a.to(tl.bfloat16), A, B, A16),
    "int to bf16": (lambda a, b: a.to(tl.bfloat16), INTEGERS * 7, B, (INTEGERS * 7).bfloat16()),
    "bf16 to int": (lambda a, b: a.to(tl.int32), SMALL, B, SMALL.int()),
    "bf16 arithmetic": (lambda a, b: a * b - a, A16, B16, A16 * B16 - A16),
    "bf16 comparison": (lambda a, b: (a > b).to(tl.int32), A16, B16, (A16 > B16).int()),
    "bf16 constant": (lambda a, b: tl.full((256,), 0.3, tl.bfloat16), A, B, A16 * 0 + 0.3),
    "bf16 fma": (lambda a, b: tl.fma(a, a, a), SMALL, B, SMALL * SMALL + SMALL),
    "bf16 sum": (lambda a, b: tl.sum(a, 0) + a * 0, SMALL, B, SMALL.sum() + SMALL * 0),
    "bf16 cumsum": (lambda a, b: tl.cumsum(a, 0), SMALL, B, SMALL.cumsum(0)),
    "bf16 dot": (
        lambda a, b: tl.reshape(tl.dot(tl.reshape(a, 16, 16), tl.reshape(a, 16, 16)), 256),
        SMALL,
        B,
        (square(SMALL) @ square(SMALL)).flatten(),
    ),
    "e4m3 to fp32": (lambda a, b: a.to(tl.float32), E4M3, B, E4M3.float()),
    "e4m3 to bf16": (lambda a, b: a.to(tl.bfloat16), E4M3, B, E4M3.bfloat16()),
    "maximum skips NaN": (lambda a, b: tl.maximum(a, b), WITH_NAN, B, WITH_NAN.fmax(B)),
    "minimum skips NaN": (lambda a, b: tl.minimum(a, b), WITH_NAN, B, WITH_NAN.fmin(B)),
    "a scalar comparison broadcasts": (
        lambda a, b: ((a > 0) & (tl.max(b, 0) > 0)).to(tl.int32),
        A,
        B,
        (A > 0).int(),
    ),
    "unsigned invert": (lambda a, b: (~a.to(tl.uint32)).to(tl.int32), INTEGERS, B, ~INTEGERS),
    "histogram drops its upper edge": (
        lambda a, b: tl.histogram(a, 256),
        INTEGERS,
        B,
        INTEGERS.bincount()[:256].int(),
    ),
}


@pytest.mark.parametrize("name", REPAIRS)
def test_it_matches_torch(name):
    step, a, b, expected = REPAIRS[name]
    torch.testing.assert_close(
        apply(step, a, b, expected), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", intrinsics._MATHS)
@pytest.mark.parametrize("module", [libdevice, cuda.libdevice])
def test_libdevice_matches_torch(module, name):
    expected = getattr(torch, name)(A.abs().double()).float()
    assert apply(lambda a, b: getattr(module, name)(a), A.abs(), B, A).equal(expected)


def test_the_rest_of_libdevice_is_not_run_and_not_blamed():
    with pytest.raises(InterpreterError) as raised:
        apply(lambda a, b: tl.extra.libdevice.j0(a), A, B, A)
    assert isinstance(raised.value.__cause__, Unsupported)


@pytest.mark.parametrize("module", [cuda, importlib.import_module("triton.language.extra.cuda")])
def test_a_kernel_runs_through_pdls_instructions(module):
    def copy(a, b):
        module.gdc_wait()
        module.gdc_launch_dependents()
        return a

    assert apply(copy, A, B, A).equal(A)


def test_an_autotuned_kernel_runs_its_first_config():
    @triton.autotune([triton.Config({"SIZE": size}) for size in (4, 8)], key=[])
    @triton.jit
    def copy(source, out, SIZE: tl.constexpr):
        tl.store(out + tl.arange(0, SIZE), tl.load(source + tl.arange(0, SIZE)))

    out = torch.zeros(8)
    copy[(1,)](A, out)
    assert out.equal(torch.cat((A[:4], torch.zeros(4))))


def test_a_loop_bound_may_be_known_only_at_run_time():
    @triton.jit
    def total(values, out):
        result = tl.zeros((), tl.int32)
        for index in range(tl.load(values)):
            result += tl.load(values + index)
        tl.store(out, result)

    out = torch.zeros(1, dtype=torch.int32)
    total[(1,)](INTEGERS[3:], out)
    assert out == INTEGERS[3:8].sum()


@pytest.mark.parametrize("attempt", ["first", "remembered"])
def test_a_remembered_type_is_the_one_that_triton_would_build(attempt):
    for element in (tl.int32, tl.float32, tl.pointer_type(tl.int32, const=True)):
        for shape in ([2, 8], [8, 2], [16], [tl.constexpr(4)]):
            block, handle = tl.block_type(element, shape), object()
            tensor = tl.tensor(handle, block)
            sizes = [int(getattr(size, "value", size)) for size in shape]
            assert (list(block.shape), block.numel) == (sizes, math.prod(sizes))
            assert [size.value for size in tensor.shape] == sizes
            assert tensor.dtype is block.element_ty is element
            assert tensor.handle is handle
    with pytest.raises(ValueError, match="power of 2"):
        tl.block_type(tl.int32, [3])
