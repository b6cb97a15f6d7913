"""Draws cases from a Hypothesis strategy, in short rounds that can each be drawn again."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator

import hypothesis
from hypothesis import configuration
from hypothesis.errors import Unsatisfiable
from hypothesis.strategies import SearchStrategy

from pytest_dsv4.core.contracts import Case

_ROUND = 9
_MOST_STALE_ROUNDS = 5  # in a row, and the strategy is taken to have no new case


def seed_for(clause: str, run_seed: int) -> int:
    """The same for every target, so that two releases meet the same cases."""
    return run_seed << 32 | zlib.crc32(clause.encode())


def draw_distinct(
    strategy: SearchStrategy[Case], seed: int, take: Callable[[int, Case], None]
) -> None:
    """Give `take` each new case, after the number of its round, until it raises or none is left.

    After ten examples, most of Hypothesis's are an earlier one again, with one part copied over
    another. Fresh rounds reach more, for the same price.
    """
    seen: set[Case] = set()

    def take_if_new(number: int, case: Case) -> None:
        if case not in seen:
            seen.add(case)
            take(number, case)

    stale = 0
    for number in itertools.count():
        before = len(seen)
        try:
            draw_round(strategy, seed, number, functools.partial(take_if_new, number))
        except Unsatisfiable:  # a strict filter may let nothing through in one round
            if not seen:
                raise
        stale = 0 if len(seen) > before else stale + 1
        if stale == _MOST_STALE_ROUNDS:
            return


def draw_round(
    strategy: SearchStrategy[Case], seed: int, number: int, take: Callable[[Case], None]
) -> None:
    """If `take` raises an `Exception`, Hypothesis shrinks the case, and raises that of the last."""

    # Every setting is spelt out, so that none comes from the host's Hypothesis profile.
    @hypothesis.seed(seed << 32 | number)
    @hypothesis.settings(
        max_examples=_ROUND,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        backend="hypothesis",
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def holds(case: Case) -> None:
        take(case)

    holds()


@contextlib.contextmanager
def scratch_storage() -> Iterator[None]:
    """Even with no database, Hypothesis would leave a folder in the host's repository."""
    hosts = vars(configuration).get("__hypothesis_home_directory")  # it has no getter
    with tempfile.TemporaryDirectory(prefix="dsv4-") as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(hosts)
