"""How a router is launched: with programmatic dependent launch (PDL), or without.

PDL has three switches: an attribute of the launch, a wait in the kernel, and a signal to the
kernels after it. The target makes its real launch as if on `arch`, and the suite observes it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_dsv4.contracts.launch.strategies import BEFORE_SM90, around_the_exemption, from_sm90, on
from pytest_dsv4.core.clauses import claims, clause, takes

if TYPE_CHECKING:
    from pytest_dsv4.contracts.launch.trial import LaunchTrial


@clause("launch.before-sm90", "required", cases=on(*BEFORE_SM90), needs=[takes("arch")])
def before_sm90(launch: LaunchTrial) -> None:
    """Below SM90 there is no attribute, no wait and no signal: such a GPU has none of them.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`, on an older GPU.
    """
    launch.expect_each(lambda seen: not any(seen))


@clause("launch.one-decision", "required", cases=from_sm90, weight=2)
def one_decision(launch: LaunchTrial) -> None:
    """The attribute, the wait and the signal are all on, or all off.

    A kernel that declares `signals=False` leaves the signal to its exit.

    Sent by vLLM's `fused_topk_bias` and SGLang's `select_experts`.
    """
    signals = launch.keywords.signals
    launch.expect_each(lambda seen: seen == (seen.pdl, seen.pdl, seen.pdl and signals))


@clause(
    "launch.pdl-from-sm90",
    "claimed",
    cases=from_sm90,
    needs=[claims("pdl_from_sm90"), takes("arch")],
)
def pdl_from_sm90(launch: LaunchTrial) -> None:
    """From SM90 on every launch uses PDL, but for an exemption that the target claims."""
    launch.expect_pdl(not (launch.keywords.sm103_exemption and launch.case.exempt))


@clause(
    "launch.sm103-exemption",
    "claimed",
    cases=around_the_exemption,
    needs=[claims("sm103_exemption"), takes("arch")],
    weight=8,  # enough, in every profile, to try them all
)
def sm103_exemption(launch: LaunchTrial) -> None:
    """PDL is off on SM103 for sqrtsoftplus, top 6 of 384 and 1 to 8 rows, and nowhere else."""
    launch.expect_pdl(not launch.case.exempt)
