"""The capability gate. It asks each backend what it can do, and knows no vendor or architecture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.records import Backend


def refuse(backend: Backend, lack: str) -> NoReturn:
    raise ValueError(
        f"{backend.name} {lack}, so adaptive verification cannot start. "
        "Set enable_adaptive_verification to false, or choose another attention backend."
    )


def check_device_lengths(backends: Sequence[Backend]) -> None:
    for backend in backends:
        if not backend.device_query_lengths:
            refuse(backend, "needs the CPU's query lengths to be exact")


def replays_ragged(backend: Backend, max_query_len: int) -> bool:
    if backend.graph_support == "UNIFORM_BATCH":
        return (backend.bound or 0) >= max_query_len
    return backend.graph_support == "ALWAYS"


def check_graphs(backends: Sequence[Backend], max_query_len: int) -> None:
    for backend in backends:
        if not replays_ragged(backend, max_query_len):
            refuse(backend, f"cannot replay a graph on queries of 1 to {max_query_len} tokens")


@target("gate", name="reference/gate", bounded_graphs=True)
def gate(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    if enabled:
        check_device_lengths(backends)
        check_graphs(backends, max_query_len)
    return enabled
