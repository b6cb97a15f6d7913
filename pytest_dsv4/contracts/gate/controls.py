"""Controls and variants for the gate contract."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NoReturn

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.gate import reference as reference
from pytest_dsv4.core.records import Backend

control = functools.partial(mutants.control, "gate", of=reference.gate)
variant = functools.partial(mutants.variant, "gate", of=reference.gate)


@control("checks-when-disabled", "disabled")
def checks_when_disabled(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    return reference.gate(True, backends, max_query_len) and enabled


@control("never-starts", "capable-backends")
def never_starts(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    reference.gate(enabled, backends, max_query_len)
    return False


@control("first-backend-only", "device-lengths")
def first_backend_only(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    return reference.gate(enabled, backends[:1], max_query_len)


@control("falls-back-silently", "device-lengths")
def falls_back_silently(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    capable = all(backend.device_query_lengths for backend in backends)
    return reference.gate(enabled and capable, backends, max_query_len)


@control("first-check-only", "graph-support", step="check_graphs")
def first_check_only(backends: Sequence[Backend], max_query_len: int) -> None:
    """A backend's claim was flipped, and nothing asks whether its graphs can honour it."""


@control("bound-counts-drafts-only", "graph-support", step="replays_ragged")
def bound_counts_drafts_only(backend: Backend, max_query_len: int) -> bool:
    return reference.replays_ragged(backend, max_query_len - 1)


@control("one-backend-at-a-time", "check-order")
def one_backend_at_a_time(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    return all(reference.gate(enabled, [backend], max_query_len) for backend in backends)


@control("names-no-backend", "refusal-message", step="refuse")
def names_no_backend(backend: Backend, lack: str) -> NoReturn:
    reference.refuse(Backend("A backend"), lack)


@control("names-no-setting", "refusal-message", step="refuse")
def names_no_setting(backend: Backend, lack: str) -> NoReturn:
    raise ValueError(f"{backend.name} {lack}")


def _only_always(backend: Backend, max_query_len: int) -> bool:
    return backend.graph_support == "ALWAYS"


ignores_bounds = control(
    "ignores-bounds", "bounded-graphs", bounded_graphs=True, step="replays_ragged"
)(_only_always)
only_always = variant("only-always", step="replays_ragged")(_only_always)


@variant("lists-every-offender", setting="--no-adaptive", bounded_graphs=True)
def lists_every_offender(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> object:
    """Has a setting of its own, and returns a manager or None, as vLLM does."""
    offenders = [
        backend.name
        for backend in backends
        if not (backend.device_query_lengths and reference.replays_ragged(backend, max_query_len))
    ]
    if enabled and offenders:
        raise ValueError(f"pass --no-adaptive, or replace {' and '.join(offenders)}")
    return object() if enabled else None
