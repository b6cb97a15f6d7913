"""Whether the next kernel can read a result as it is: its dtype, its layout and its alignment."""

from __future__ import annotations

from typing import Any, NamedTuple

from pytest_dsv4.contracts.buffers import Buffers
from pytest_dsv4.contracts.kernel import Form, Kernel
from pytest_dsv4.contracts.results import by_name
from pytest_dsv4.core.errors import Violation


class Layout(NamedTuple):
    """A tensor's, noted before it is copied. It keeps no memory alive."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_dense: bool
    rows_are_dense: bool
    row_addresses: tuple[int, int]
    """Of the first two rows."""


def layouts_of(buffers: Buffers, returned: object) -> dict[str, Layout]:
    return {
        name: Layout(
            str(tensor.dtype).removeprefix("torch."),
            tuple(tensor.shape),
            tensor.stride(),
            tensor.is_contiguous(),
            tensor[0].is_contiguous(),
            (tensor.data_ptr(), tensor[min(1, len(tensor) - 1)].data_ptr()),
        )
        for name, tensor in by_name(buffers, returned).items()
        if tensor.dim() and tensor.numel()
    }


def expect_usable(kernel: Kernel, layouts: dict[str, Layout], keywords: Any, when: str) -> None:
    for name, layout in layouts.items():
        if (form := kernel.returns[name].form) and (fault := _fault(form, layout, keywords)):
            symptom, seen = fault
            advice = "if its caller converts it, declare converted=True"
            raise Violation("wrong", f"{when}{name} {seen}; {advice}", symptom)


def _fault(form: Form, layout: Layout, keywords: Any) -> tuple[str, str] | None:
    dtypes = form.dtypes(keywords)
    if layout.dtype not in dtypes:
        return "dtype", f"is {layout.dtype}, and the next kernel reads {' or '.join(dtypes)}"
    if not (layout.rows_are_dense if form.rows_apart else layout.is_dense):
        needed = "each row" if form.rows_apart else "it"
        seen = f"has shape {layout.shape} and strides {layout.strides}"
        return "layout", f"{seen}, and the next kernel reads {needed} as contiguous"
    if any(address % form.alignment for address in layout.row_addresses):
        return "alignment", f"has a row that is not aligned to {form.alignment} bytes"
    return None
