import math

import pytest
import torch

from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.run.guards import Guarded


def guarded(fill=0.0, writable=False):
    return Guarded("x", (2, 3), torch.float32, torch.device("cpu"), fill, 5, writable)


def write(buffer, offset, value):
    buffer.tensor.as_strided((1,), (1,), buffer.tensor.storage_offset() + offset).fill_(value)


@pytest.mark.parametrize(
    ("offset", "place"),
    [
        (-1, "element 1 before the start of x"),
        (3, r"the gap after x\[0, 2\]"),
        (10, "element 1 past the end of x"),
    ],
)
def test_a_write_outside_a_writable_tensor_is_placed(offset, place):
    buffer = guarded(writable=True)
    buffer.tensor.fill_(1)
    buffer.check()
    write(buffer, offset, 2)
    with pytest.raises(Violation, match=f"wrote 2.0 to {place}, which held 0.0"):
        buffer.check()


def test_inputs_are_compared_by_their_bits():
    guarded(math.nan).check()
    buffer = guarded()
    write(buffer, 6, -0.0)
    with pytest.raises(Violation, match=r"wrote -0.0 to x\[1, 1\]"):
        buffer.check()


def test_margins_keep_the_allocators_alignment():
    buffer = Guarded("x", (4,), torch.uint8, torch.device("cpu"), 0)
    assert (buffer.tensor.data_ptr() - buffer.tensor.untyped_storage().data_ptr()) % 512 == 0


def test_scratch_with_rows_far_apart_includes_the_gap_after_its_last_row():
    buffer = Guarded("scores", (2, 5), torch.float32, torch.device("cpu"), 7, row_stride=2**30)
    buffer.scratch = True
    buffer.tensor.as_strided((2, 8), (2**30, 1)).zero_()
    buffer.check()
