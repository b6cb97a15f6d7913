"""Fixtures for a host's own tests."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import pytest


@pytest.fixture
def flashinfer_stub() -> Iterator[Callable[[str], None]]:
    """Call it with a shape, such as "contains_envelope", to make that the importable FlashInfer.

    It lasts until the next call or the end of the test.
    """
    from pytest_dsv4.contracts.dispatch import stubs

    with contextlib.ExitStack() as stack:

        def use(shape: str) -> None:
            folder = stubs.folder_of(shape)
            stack.close()
            stack.enter_context(stubs.flashinfer_from(folder))

        yield use
