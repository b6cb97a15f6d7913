"""Declares a control, with the clause that must catch it, or a legal variant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.targets import Fault, declare

C = TypeVar("C", bound=Callable[..., Any])


def control(
    contract: str,
    name: str,
    clause: str,
    *kinds: Kind,
    timeout: float | None = None,
    blames: str | None = None,
    **keywords: object,
) -> Callable[[C], C]:
    fault = Fault(f"{contract}.{clause}", kinds or ("wrong",), blames, timeout)
    return declare(contract, {"name": f"controls/{name}", **keywords}, fault)


def variant(contract: str, name: str, **keywords: object) -> Callable[[C], C]:
    return declare(contract, {"name": f"variants/{name}", **keywords})
