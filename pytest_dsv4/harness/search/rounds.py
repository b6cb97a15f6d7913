"""Runs Hypothesis, in short rounds that can each be drawn again."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import hypothesis
from hypothesis import configuration
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider
from hypothesis.strategies import SearchStrategy

from pytest_dsv4.core.contracts import Case

SIZE = 9

_RECORDED = "dsv4-recorded"


def draw_round(
    strategy: SearchStrategy[Case],
    seed: int,
    take: Callable[[Case], None],
    backend: str = "hypothesis",
) -> None:
    """If `take` raises an `Exception`, Hypothesis shrinks the case, and raises that of the last."""

    # Every setting is spelt out, so that none comes from the host's Hypothesis profile.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=SIZE,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        backend=backend,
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

    with _scratch_storage():
        holds()


def draw_recorded(
    strategy: SearchStrategy[Case], choices: Sequence[int], take: Callable[[Case], None]
) -> None:
    """A round whose example is the one that these choices make."""
    AVAILABLE_PROVIDERS[_RECORDED] = f"{__name__}.{Recorded.__name__}"
    Recorded.choices = choices
    draw_round(strategy, 0, take, _RECORDED)


class Recorded(PrimitiveProvider):
    """A Hypothesis backend. Hypothesis itself takes over once an example has failed."""

    lifetime = "test_case"
    choices: ClassVar[Sequence[int]] = ()

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._left = iter(self.choices)

    def draw_integer(self, *bounds: Any, **hints: Any) -> int:
        return next(self._left)

    def _never(self, *bounds: Any, **hints: Any) -> NoReturn:
        raise TypeError("only whole numbers are recorded")

    draw_boolean = draw_float = draw_string = draw_bytes = _never


@contextlib.contextmanager
def _scratch_storage() -> Iterator[None]:
    """Even with no database, Hypothesis would leave a folder in the host's repository."""
    hosts = vars(configuration).get("__hypothesis_home_directory")  # it has no getter
    with tempfile.TemporaryDirectory(prefix="dsv4-") as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(hosts)
