"""Finds a case that violates a clause, shrinks it within a budget, and checks that it repeats."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import hypothesis
from hypothesis import configuration
from hypothesis.errors import Unsatisfiable
from hypothesis.strategies import SearchStrategy

from pytest_dsv4.core.contracts import Case
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.verdicts import Verdict

_ROUND = 9
_MOST_STALE_ROUNDS = 5  # in a row, and the strategy is taken to have no new case
_RACE_TRIES = 6
_MOST_EXCUSED = 10  # each may cost a worker
_LEAST_HANG_SECONDS = 1.0


def seed_for(clause: str, run_seed: int) -> int:
    """The same for every target, so that two releases meet the same cases."""
    return run_seed << 32 | zlib.crc32(clause.encode())


@dataclass(frozen=True)
class Budget:
    cases: int
    timeout: float
    shrink_seconds: float
    seed: int
    confirm: bool = True
    """Whether to see that a failure repeats in a fresh worker."""
    excused: tuple[Kind, ...] = ()
    """Known kinds of violation, past which the search goes on for another."""


@dataclass
class Finding:
    """The state of a search, and in the end its result."""

    verdict: Verdict = field(default_factory=lambda: Verdict("not-run", detail="no case ran"))
    case: Case | None = None
    """The case that failed, if one did."""
    cases: int = 0
    """Distinct cases judged, up to and including the first that failed."""
    origin: str = ""
    """How `case` came about: "shrunk", "partly shrunk", "generated", "pinned" or "saved"."""
    shrink_calls: int = 0
    repeats: bool = True
    """Whether `case` fails in a fresh worker too."""
    excused: list[tuple[Case, Verdict]] = field(default_factory=list)
    simulated: set[str] = field(default_factory=set)

    def state(self) -> str:
        if self.case is None:
            return f"{self.cases} cases"
        return f"shrinking ({self.verdict.kind}), {self.shrink_calls} tries"


class _Fails(Exception):
    """Tells Hypothesis that a case fails."""


class _Stop(BaseException):
    """Ends the search at once. Hypothesis lets a `BaseException` through."""


class _Enough(BaseException):
    """Ends the drawing: a case has failed, or the budget is spent."""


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


class Search:
    def __init__(
        self,
        judge: Callable[[Case, float], Verdict],
        reset: Callable[[], None],
        budget: Budget,
        begin: Callable[[Case], None] = lambda case: None,
    ) -> None:
        """`judge` runs one case under a deadline, and `reset` gets it a fresh worker.

        `begin` is told the case that `judge` gets next, so that it runs while another is drawn.
        """
        self.finding = Finding()
        self._judge = judge
        self._reset = reset
        self._begin = begin
        self._budget = budget
        self._begun: list[Case] = []
        self._begun_in_round = 0
        self._fails: dict[Case, Verdict | None] = {}
        self._first: tuple[Case, Verdict] | None = None
        self._first_origin = ""
        self._slowest_pass = 0.0
        self._tries = 1
        self._shrink_until = 0.0

    def run(self, strategy: SearchStrategy[Case], pinned: Iterable[Case]) -> Finding:
        """Generated cases go first, since only those can shrink."""
        with contextlib.suppress(_Stop, _Fails):
            self._generate(strategy)
            for case in pinned:
                self._probe(case, "pinned")
        return self._conclude()

    def replay(self, case: Case, tries: int | None = None) -> Finding:
        """Several tries, in case the fault is a race."""
        with contextlib.suppress(_Stop, _Fails):
            for _ in range(tries or _RACE_TRIES):
                self.finding.cases = 0
                self._explore(case, "saved")
        if self._first:
            self._reset()
        return self.finding

    def _generate(self, strategy: SearchStrategy[Case]) -> None:
        with _scratch_storage():
            with contextlib.suppress(_Enough):
                self._draw(strategy)
                self._settle()
            if self._first:
                self._shrink(strategy)

    def _draw(self, strategy: SearchStrategy[Case]) -> None:
        """In short rounds: after ten examples, most of Hypothesis's are an earlier one again,
        with one part copied over another. Fresh draws reach more, for the same price.
        """
        stale = 0
        for number in itertools.count():
            before = self.finding.cases + len(self._begun)
            try:
                self._round(strategy, number, functools.partial(self._hand_over, number))
            except Unsatisfiable:  # a strict filter may let nothing through in one round
                if not before:
                    raise
            stale = 0 if self.finding.cases + len(self._begun) > before else stale + 1
            if stale == _MOST_STALE_ROUNDS:
                return

    def _hand_over(self, round_number: int, case: Case) -> None:
        if case not in self._fails and case not in self._begun:
            self._settle()
            self._begun, self._begun_in_round = [case], round_number
            self._begin(case)

    def _settle(self) -> None:
        if self._begun:
            self._explore(self._begun.pop(), "generated")
            if self._first or self.finding.cases >= self._budget.cases:
                raise _Enough

    def _shrink(self, strategy: SearchStrategy[Case]) -> None:
        """Hypothesis has not seen the failure, so the round that drew it is drawn again."""
        try:
            self._round(strategy, self._begun_in_round, lambda case: self._probe(case, "generated"))
        except _Fails:
            self.finding.origin = "shrunk"
        raise _Stop

    def _round(
        self, strategy: SearchStrategy[Case], number: int, take: Callable[[Case], None]
    ) -> None:
        # Every setting is spelt out, so that none comes from the host's Hypothesis profile.
        @hypothesis.seed(self._budget.seed << 32 | number)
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

    def _probe(self, case: Case, origin: str) -> None:
        # Each case keeps its first verdict, so Hypothesis never sees a race as flakiness.
        if case not in self._fails:
            if self._first:
                self._try_smaller(case)
            else:
                self._explore(case, origin)
        if verdict := self._fails[case]:
            self.finding.case, self.finding.verdict = case, verdict
            raise _Fails

    def _explore(self, case: Case, origin: str) -> None:
        finding = self.finding
        verdict = self._judge(case, self._budget.timeout)
        finding.simulated.update(verdict.simulated)
        finding.verdict = verdict
        if verdict.outcome in ("error", "not-run"):
            finding.case = case if verdict.outcome == "error" else None
            raise _Stop
        finding.cases += 1
        if verdict.kind in self._budget.excused:
            finding.excused.append((case, verdict))
            finding.verdict = verdict = Verdict("pass")
            if len(finding.excused) == _MOST_EXCUSED:
                raise _Stop
        if verdict.outcome == "pass":
            self._fails[case] = None
            self._slowest_pass = max(self._slowest_pass, verdict.seconds)
            return
        self._first, self._fails[case] = (case, verdict), verdict
        finding.case, finding.origin, self._first_origin = case, origin, origin
        if origin != "generated" or not self._budget.shrink_seconds:
            raise _Stop
        self._shrink_until = time.monotonic() + self._budget.shrink_seconds
        if verdict.kind not in ("hang", "crash"):  # too slow to retry
            steady = verdict.kind != "unstable" and self._again(case, 1) and self._again(case, 1)
            self._tries = 1 if steady else _RACE_TRIES

    def _try_smaller(self, case: Case) -> None:
        if time.monotonic() > self._shrink_until:
            self.finding.origin = "partly shrunk"
            raise _Stop
        self.finding.shrink_calls += 1
        timeout = self._budget.timeout
        if self.finding.verdict.kind == "hang":  # `_conclude` waits out the full deadline
            timeout = min(timeout, max(_LEAST_HANG_SECONDS, 3 * self._slowest_pass))
        self._fails[case] = self._again(case, self._tries, timeout)

    def _again(self, case: Case, tries: int, timeout: float | None = None) -> Verdict | None:
        """The verdict, if `case` fails in the way that the first failure did."""
        assert self._first
        for _ in range(tries):
            verdict = self._judge(case, timeout or self._budget.timeout)
            if verdict.outcome == "violation" and verdict.kind == self._first[1].kind:
                return verdict
            if verdict.outcome != "pass":
                break
        return None

    def _conclude(self) -> Finding:
        """A failure can leave a target in a state in which anything fails, so start afresh."""
        finding = self.finding
        if not self._first or finding.case is None or not self._budget.confirm:
            return finding
        first, first_verdict = self._first
        tries = 1 if first_verdict.kind in ("hang", "crash") else _RACE_TRIES
        for case in dict.fromkeys((finding.case, first)):
            self._reset()
            if verdict := self._again(case, tries):
                break
        if case != finding.case or not verdict:
            finding.origin = self._first_origin
        finding.case, finding.repeats = (case, True) if verdict else (first, False)
        finding.verdict = verdict or first_verdict
        self._reset()
        return finding
