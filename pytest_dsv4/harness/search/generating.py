"""Generates a clause's cases, each with the means to shrink it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hypothesis.errors import Unsatisfiable
from hypothesis.strategies import SearchStrategy

from pytest_dsv4.core.contracts import Case
from pytest_dsv4.harness.search import rounds
from pytest_dsv4.harness.search.choices import Dealer, maker_of

REMEMBERED = 2000
"""How many of a check's cases are kept to tell repeats by, so that memory stays flat."""

_MOST_REPEATS = 100  # in a row, and the strategy is taken to have no new case


class Generated(NamedTuple):
    case: Case
    shrink: Callable[[Callable[[Case], None]], None]
    """Given a test that raises on `case`, raises what it does on the smallest such case."""


def seed_for(clause: str, run_seed: int) -> int:
    """The same for every target, so that two releases meet the same cases."""
    return run_seed << 32 | zlib.crc32(clause.encode())


def distinct(strategy: SearchStrategy[Case], seed: int) -> Iterator[Generated]:
    """Until none is left."""
    seen: set[Case] = set()
    repeats = 0
    for each in _dealt(strategy, seed) if maker_of(strategy) else _by_hypothesis(strategy, seed):
        if each is None or each.case in seen:
            if (repeats := repeats + 1) == _MOST_REPEATS:
                return
            continue
        repeats = 0
        if len(seen) < REMEMBERED:
            seen.add(each.case)
        yield each


def _dealt(strategy: SearchStrategy[Case], seed: int) -> Iterator[Generated]:
    make, dealer = maker_of(strategy), Dealer(seed)
    while make:
        case, choices = dealer.deal(make)
        yield Generated(case, functools.partial(rounds.draw_recorded, strategy, choices))


def _by_hypothesis(strategy: SearchStrategy[Case], seed: int) -> Iterator[Generated | None]:
    """None for each place that a round left empty.

    After ten examples, most of Hypothesis's are an earlier one again, with one part copied over
    another. Fresh rounds reach more, for the same price.
    """
    for number in itertools.count():
        again = functools.partial(rounds.draw_round, strategy, seed << 32 | number)
        cases: list[Case] = []
        # A strict filter may let nothing through in one round.
        with contextlib.suppress(*[Unsatisfiable] * bool(number)):
            again(cases.append)
        yield from (Generated(case, again) for case in cases)
        yield from [None] * (2 * rounds.SIZE - len(cases))
