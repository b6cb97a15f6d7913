"""Strategies for launch cases."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import get_args

from hypothesis import strategies as st

from pytest_dsv4.contracts.launch.cases import LaunchCase, Scoring
from pytest_dsv4.contracts.launch.limits import limits_of, refusal
from pytest_dsv4.core.clauses import Scope

BEFORE_SM90 = (80, 89, 86, 75)
FROM_SM90 = (90, 103, 100, 120, 103, 121)


def on(*archs: int) -> Callable[[Scope], st.SearchStrategy[LaunchCase]]:
    def strategy(scope: Scope) -> st.SearchStrategy[LaunchCase]:
        counts = (1, 6, 8, 9, 4096 if scope.on_gpu else 17)
        shapes = limits_of(scope.target).usual_shapes()
        scorings = ("sqrtsoftplus", *get_args(Scoring))
        every = itertools.product(scorings, shapes, counts, archs)
        return _any_of((LaunchCase(a, n, e, k, how) for how, (e, k), n, a in every), scope)

    return strategy


def from_sm90(scope: Scope) -> st.SearchStrategy[LaunchCase]:
    """Half of them where a policy is likeliest to have a special case."""
    return on(*FROM_SM90)(scope) | around_the_exemption(scope)


def around_the_exemption(scope: Scope) -> st.SearchStrategy[LaunchCase]:
    """The exempt launches, and those that differ from one in a single respect."""
    exempt = [LaunchCase(103, rows) for rows in range(8, 0, -1)]
    others = [
        *(replace(exempt[0], rows=rows) for rows in (9, 10, 16, 64)),
        *(replace(exempt[0], arch=arch) for arch in (100, 90, 120, 121)),
        *(replace(exempt[2], experts=experts) for experts in (256, 512)),
        *(replace(exempt[2], top_k=top_k) for top_k in (3, 8)),
        *(replace(exempt[2], scoring=scoring) for scoring in get_args(Scoring)[1:]),
        replace(exempt[2], experts=128, top_k=3),  # the draft router
    ]
    return _any_of((*exempt, *others), scope)


def _any_of(cases: Iterable[LaunchCase], scope: Scope) -> st.SearchStrategy[LaunchCase]:
    taken = [case for case in cases if not refusal(case, scope.target)]
    return st.sampled_from(taken) if taken else st.nothing()
