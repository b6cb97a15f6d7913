"""Faults in the launch policy, and its legal variants."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.mutants import mutant
from pytest_dsv4.contracts.router import reference

SCORINGS = ("sqrtsoftplus", "sigmoid")
control = functools.partial(mutants.control, "launch", scorings=SCORINGS)
variant = functools.partial(mutants.variant, "launch", scorings=SCORINGS)
exempting = functools.partial(control, clause="sm103-exemption", sm103_exemption=True)
policy = functools.partial(mutant, reference.launch)


def forcing(**switches: bool) -> Callable[..., None]:
    return policy(switches=lambda pdl: {**reference.switches(pdl), **switches})


def exempt_as_if(**changes: Callable[[int], object]) -> Callable[..., None]:
    """An exemption that misreads one of its conditions."""

    def is_exempt(*values: int) -> bool:
        given = zip(("arch", "rows", "experts", "top_k", "scoring"), values, strict=True)
        return reference.is_exempt(*(changes.get(n, lambda v: v)(v) for n, v in given))  # type: ignore[arg-type]

    return policy(is_exempt=is_exempt)


TARGETS = [
    control("pdl-on-ampere", "before-sm90")(policy(has_pdl=lambda arch: arch >= 80)),
    control("always-waits", "before-sm90")(forcing(WAITS=True)),
    control("attribute-without-wait", "one-decision")(forcing(WAITS=False)),
    control("never-signals", "one-decision")(forcing(SIGNALS=False)),
    control("exemption-leaves-the-attribute", "one-decision")(forcing(launch_pdl=True)),
    control("pdl-on-hopper-only", "pdl-from-sm90", pdl_from_sm90=True)(
        policy(has_pdl=lambda arch: arch // 10 == 9)
    ),
    exempting("exempts-sm100")(exempt_as_if(arch=lambda arch: 103 if arch == 100 else arch)),
    exempting("exempts-nine-rows")(exempt_as_if(rows=lambda rows: rows - 1)),
    exempting("exempts-seven-rows")(exempt_as_if(rows=lambda rows: rows + 1)),
    exempting("exempts-the-draft-router")(exempt_as_if(experts=lambda _: 384, top_k=lambda _: 6)),
    exempting("exempts-any-scoring")(exempt_as_if(scoring=lambda _: "sqrtsoftplus")),
    variant("never-pdl")(policy(has_pdl=lambda arch: False)),
    variant("no-exemption", pdl_from_sm90=True)(policy(is_exempt=lambda *shape: False)),
    variant("signals-at-exit", signals=False, sm103_exemption=True)(forcing(SIGNALS=False)),
]
