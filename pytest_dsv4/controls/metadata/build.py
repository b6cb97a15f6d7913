"""Declares controls and variants: one of the reference's paths, with a step replaced."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pytest_dsv4.controls import declaring
from pytest_dsv4.controls.copies import fresh_copy
from pytest_dsv4.reference.metadata import kernels

control = functools.partial(declaring.control, "metadata")
variant = functools.partial(declaring.variant, "metadata")


def replacing(step: str, path: str) -> Callable[[object], type]:
    """Turns a replacement for one step into the class `path`, which uses it."""
    return lambda replacement: getattr(fresh_copy(kernels, {step: replacement}), path)
