"""The capability gate for adaptive verification.

The feature trims each request's drafts on the device, and replays graphs on the ragged batch that
results. It may start only if every attention backend of the target model can follow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.gate.cases import GateCase
from pytest_dsv4.contracts.gate.strategies import (
    Gates,
    any_flaw,
    bounded_graphs,
    no_device_lengths,
    weak_graphs,
)
from pytest_dsv4.core.clauses import claims, clause
from pytest_dsv4.core.records import Backend

if TYPE_CHECKING:
    from pytest_dsv4.contracts.gate.trial import GateTrial


@clause("gate.disabled", "required", cases=Gates((any_flaw,), enabled=False))
def disabled(gate: GateTrial) -> None:
    """With the setting off the feature is off, and no backend is refused.

    Sent by vLLM's `GPUModelRunner` at start-up, by default.
    """
    gate.expect_on(False)


@clause("gate.capable-backends", "required", cases=Gates())
def capable_backends(gate: GateTrial) -> None:
    """The feature starts when every backend takes device lengths and has graph support ALWAYS.

    Sent by vLLM's `GPUModelRunner` at start-up, with adaptive verification turned on.
    """
    gate.expect_on(True)


@clause("gate.device-lengths", "required", cases=Gates((no_device_lengths,)), weight=2)
def device_lengths(gate: GateTrial) -> None:
    """One backend that needs the CPU's query lengths to be exact is enough for a refusal.

    Sent by vLLM's `GPUModelRunner` at start-up, with adaptive verification turned on.
    """
    gate.expect_refusal()


@clause(
    "gate.graph-support",
    "required",
    cases=Gates((weak_graphs,)),
    pinned=lambda scope: [GateCase((Backend("AlderMLA", True, "UNIFORM_BATCH"),))],
    weight=4,
)
def graph_support(gate: GateTrial) -> None:
    """Taking device lengths is not enough: graph support below ALWAYS is refused too.

    Sent by vLLM's `GPUModelRunner` at start-up, with adaptive verification turned on.
    """
    gate.expect_refusal()


@clause("gate.check-order", "required", cases=Gates((no_device_lengths, weak_graphs)), weight=2)
def check_order(gate: GateTrial) -> None:
    """Device lengths are checked first, on every backend, before any backend's graph support.

    Sent by vLLM's `GPUModelRunner` at start-up, with adaptive verification turned on.
    """
    gate.expect_refusal_naming(gate.without_device_lengths)


@clause("gate.refusal-message", "required", cases=Gates((any_flaw,)), weight=2)
def refusal_message(gate: GateTrial) -> None:
    """A refusal names an offending backend, and the setting that turns the feature off.

    Sent by vLLM's `GPUModelRunner` at start-up, with adaptive verification turned on.
    """
    gate.expect_refusal_naming(gate.without_device_lengths + gate.with_weak_graphs)
    gate.expect_refusal_saying(gate.setting)


@clause(
    "gate.bounded-graphs",
    "claimed",
    cases=Gates((bounded_graphs,)),
    needs=[claims("bounded_graphs")],
)
def bounded(gate: GateTrial) -> None:
    """A UNIFORM_BATCH backend is accepted if its bound is at least the longest query."""
    gate.expect_on(True)
