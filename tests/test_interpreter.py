"""What the repaired interpreter does that no GPU can confirm. test_differential.py has the rest."""

import importlib
import itertools
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import interpreter_builder

from pytest_dsv4.harness.cpu import arithmetic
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


A, B = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
INTEGERS = torch.arange(2, 258, dtype=torch.int32)
IN_TORCH = {"rint": "round"}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *itertools.product([libdevice, cuda.libdevice], arithmetic.LIBDEVICE),
        *itertools.product([tl], arithmetic.MATHS),
    ],
)
def test_maths_is_correctly_rounded(module, name):
    expected = getattr(torch, IN_TORCH.get(name, name))(A.abs().double()).float()
    assert apply(lambda a, b: getattr(module, name)(a), A.abs(), B, A).equal(expected)


def test_a_routers_softplus_may_negate_bf16_logits():
    logits = A.bfloat16()
    assert apply(lambda a, b: -tl.abs(a), logits, B, logits).equal(-logits.abs())


def test_a_routers_padded_row_may_be_all_nan():
    padded = torch.full_like(A, math.nan)
    assert not apply(lambda a, b: tl.argmax(a, 0), padded, B, INTEGERS).any()


@pytest.mark.parametrize("find", [tl.argmax, tl.argmin])
def test_a_kernel_cannot_rely_on_a_nan_losing_or_on_a_fast_tie_going_left(find):
    one_nan, tied = A.where(INTEGERS != 9, math.nan), torch.zeros_like(A)
    assert apply(lambda a, b: find(a, 0), one_nan, B, INTEGERS).eq(7).all()
    assert apply(lambda a, b: find(a, 0, tie_break_left=False), tied, B, INTEGERS).eq(255).all()


def scaled_dot(a, b):
    square = tl.zeros((32, 32), tl.bfloat16)
    return tl.dot_scaled(square, None, "bf16", square, None, "bf16")


UNSUPPORTED = {
    "libdevice.j0": lambda a, b: libdevice.j0(a),
    "fp8e4b15": lambda a, b: a.to(tl.float8e4b15),
    "RTZ": lambda a, b: a.to(tl.float8e5, fp_downcast_rounding="rtz"),
    "dot_scaled": scaled_dot,
    "bf16": lambda a, b: tl.atomic_add(a.to(tl.int64).to(tl.pointer_type(tl.bfloat16)), b, a != a),
    "no bin": lambda a, b: tl.histogram(tl.arange(0, 256) + 1, 256),
    "create_novelty": lambda a, b: interpreter_builder.create_novelty(),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_is_not_repaired_is_not_run_and_not_blamed(name):
    with pytest.raises(InterpreterError, match=name) as raised:
        apply(UNSUPPORTED[name], A, B, A)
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


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("wanted", [0, 700, 1024])
@pytest.mark.parametrize("other", [None, 7])
def test_a_large_load_reads_only_what_its_mask_wants(dtype, wanted, other):
    @triton.jit
    def kernel(source, places, out, wanted, OTHER: tl.constexpr):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
        tl.store(out + at, tl.load(source + tl.load(places + at), at < wanted, OTHER))

    source, out = (torch.arange(1024) % 251).to(dtype), torch.ones(1024, dtype=dtype)
    places = torch.randperm(1024, generator=torch.Generator().manual_seed(0))
    expected = torch.cat((source[places[:wanted]], torch.full_like(out[wanted:], other or 0)))
    places[wanted:] = 2**40  # unmapped
    kernel[(1,)](source, places, out, wanted, other)
    assert out.equal(expected)


def test_a_large_load_may_be_unaligned():
    @triton.jit
    def kernel(source, out):
        at = tl.arange(0, 1024)
        tl.store(out + at, tl.load((source + 1).to(tl.pointer_type(tl.int32)) + at))

    source, out = (torch.arange(4097) % 251).byte(), torch.empty(1024, dtype=torch.int32)
    kernel[(1,)](source, out)
    assert out.view(torch.uint8).equal(source[1:])


def test_a_remembered_broadcast_is_of_the_new_values():
    @triton.jit
    def kernel(out, scale):
        rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 8)
        tl.store(out + rows * 8 + columns, rows * scale - (scale + columns))

    for scale in (3, 5):
        kernel[(1,)](out := torch.empty(4, 8, dtype=torch.int32), scale)
        assert out.tolist() == [[r * scale - scale - c for c in range(8)] for r in range(4)]
