"""Finds a case that violates a clause, shrinks it within a budget, and checks that it repeats."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hypothesis.strategies import SearchStrategy

from pytest_dsv4.core.contracts import Case
from pytest_dsv4.core.dumps import Dump
from pytest_dsv4.core.verdicts import Pending, Verdict
from pytest_dsv4.harness.search import generating

_RACE_TRIES = 6
_MOST_WORKERS_LOST = 10  # to violations that are excused
_LEAST_HANG_SECONDS = 1.0
_IN_FLIGHT = 8  # so that the worker never waits, even for a case that is slow to draw


@dataclass(frozen=True)
class Hang:
    """One that the target has shown at the full deadline, which need not be waited out again."""

    clause: str
    slowest_pass: float


@dataclass(frozen=True)
class Budget:
    cases: int
    timeout: float
    shrink_seconds: float
    seed: int
    confirm: bool = True
    """Whether to see that a failure repeats in a fresh worker."""
    excuses: Callable[[Verdict], bool] = lambda violation: False
    """Whether a violation is a known one, past which the search goes on for another."""
    suspects: Callable[[Case], Iterable[Case]] = lambda case: ()
    """For a case that crashed: others that would each, if they crashed too, say why."""
    skip: int = 0
    """Generated cases that an earlier search with this seed has judged."""
    seconds: float | None = None
    """If given, the search goes on for this long, in place of `cases`."""
    earlier_hang: Hang | None = None


@dataclass
class Finding:
    """The state of a search, and in the end its result."""

    verdict: Verdict = field(default_factory=lambda: Verdict("not-run", detail="no case ran"))
    case: Case | None = None
    """The case that failed, if one did."""
    cases: int = 0
    """Distinct cases judged, up to and including the first that failed."""
    origin: str = ""
    """How `case` came about: "shrunk", "partly shrunk", "generated", "pinned", and so on."""
    shrink_calls: int = 0
    repeats: bool = True
    """Whether `case` fails in a fresh worker too."""
    excused: list[tuple[Case, Verdict]] = field(default_factory=list)
    simulated: set[str] = field(default_factory=set)
    idle: bool = True
    """No case has given the target any work."""
    generated: int = 0
    exhausted: bool = False
    """The strategy has no new case left."""
    seconds: float = 0
    """Spent searching: not loading, compiling or shrinking."""
    slowest_pass: float = 0

    def state(self) -> str:
        if self.case is None:
            return f"{self.cases} cases"
        return f"shrinking ({self.verdict.kind}), {self.shrink_calls} tries"


class _Fails(Exception):
    """Tells Hypothesis that a case fails."""


class _Stop(BaseException):
    """Ends the search at once. Hypothesis lets a `BaseException` through."""


class Search:
    def __init__(
        self, start: Callable[[Case, float], Pending], reset: Callable[[], None], budget: Budget
    ) -> None:
        """`start` runs one case under a deadline, and `reset` gets it a fresh worker."""
        self.finding = Finding()
        self._start = start
        self._reset = reset
        self._budget = budget
        self._most_cases = budget.cases
        self._fails: dict[Case, Verdict | None] = {}
        self._first: tuple[Case, Verdict] | None = None
        self._first_origin = ""
        self._noted_at = time.monotonic()
        self._tries = 1
        self._shrink_until = 0.0

    def run(
        self, strategy: SearchStrategy[Case], pinned: Iterable[Case], last: Case | None = None
    ) -> Finding:
        """The case that failed `last` goes first. Then the generated, since only those shrink."""
        with contextlib.suppress(_Stop, _Fails):
            if last is not None:
                self._repeat(last, "last", _RACE_TRIES)
            cases = generating.distinct(strategy, self._budget.seed)
            self._generate(itertools.islice(cases, self._budget.skip, None))
            for case in pinned:
                self._probe(case, "pinned")
        return self._conclude()

    def cut_down(self, dump: Dump) -> Finding:
        """Its one case, which shrinks by losing rows."""

        def shrink(test: Callable[[Case], None]) -> None:
            def fails(case: Dump) -> bool:
                with contextlib.suppress(_Fails):
                    test(case)
                    return False
                return True

            test(dump.smallest(fails))

        with contextlib.suppress(_Stop):
            self._generate(iter([generating.Generated(dump, shrink)]))
        return self._conclude()

    def replay(self, case: Case, tries: int | None = None) -> Finding:
        with contextlib.suppress(_Stop):
            self._repeat(case, "saved", tries or _RACE_TRIES)
        if self._first:
            self._reset()
        return self.finding

    def _repeat(self, case: Case, origin: str, tries: int) -> None:
        """Several tries, in case the fault is a race."""
        for _ in range(tries):
            self.finding.cases = 0
            self._explore(case, origin)
            if self.finding.excused:
                break
        # It takes no generated case's place, so a seed reaches as far as it would have.
        self._most_cases += 1

    def _generate(self, cases: Iterator[generating.Generated]) -> None:
        """Each case runs while the next are drawn."""
        finding = self.finding
        running: deque[tuple[generating.Generated, Pending]] = deque()
        while True:
            while len(running) < _IN_FLIGHT and self._affords(len(running)):
                if each := next(cases, None):
                    running.append((each, self._start(each.case, self._first_deadline())))
                finding.exhausted = each is None
            if not running:
                return
            each, verdict = running.popleft()
            finding.generated += 1
            self._note(each.case, verdict(), "generated")
            if self._first:
                try:
                    each.shrink(lambda case: self._probe(case, "generated"))
                except _Fails:
                    finding.origin = "shrunk"
                raise _Stop

    def _affords(self, running: int) -> bool:
        """Whether there is room for one more case."""
        finding, seconds = self.finding, self._budget.seconds
        if finding.exhausted or seconds is None:
            return not finding.exhausted and finding.cases + running < self._most_cases
        usual = finding.seconds / max(1, finding.cases)
        return finding.seconds + (running + 0.5) * usual < seconds

    def _first_deadline(self) -> float:
        if hang := self._budget.earlier_hang:
            slowest = max(hang.slowest_pass, self.finding.slowest_pass)
            return min(self._budget.timeout, max(_LEAST_HANG_SECONDS, 10 * slowest))
        return self._budget.timeout

    def _probe(self, case: Case, origin: str) -> None:
        # Each case keeps its first verdict, so Hypothesis never sees a race as flakiness.
        if case not in self._fails:
            if self._first:
                self._try_smaller(case)
            else:
                self._explore(case, origin)
        if verdict := self._fails.get(case):
            self.finding.case, self.finding.verdict = case, verdict
            raise _Fails

    def _explore(self, case: Case, origin: str) -> None:
        self._note(case, self._start(case, self._first_deadline())(), origin)

    def _note(self, case: Case, verdict: Verdict, origin: str) -> None:
        finding, hang, now = self.finding, self._budget.earlier_hang, time.monotonic()
        finding.seconds += max(0, now - self._noted_at - verdict.loading)
        self._noted_at = now
        finding.simulated.update(verdict.simulated)
        if hang and verdict.kind == "hang":  # too short a wait may prove nothing
            why = f"a case seems to hang, as one of {hang.clause} did; fix that first"
            verdict = Verdict("not-run", detail=why)
        finding.verdict = verdict
        if verdict.outcome in ("error", "not-run"):
            finding.case = case if verdict.outcome == "error" else None
            raise _Stop
        finding.cases += 1
        finding.idle &= verdict.idle
        if verdict.outcome == "violation" and self._budget.excuses(verdict):
            finding.excused.append((case, verdict))
            finding.verdict = verdict = Verdict("pass")
            lost = sum(v.spoils_worker or v.kind in ("hang", "crash") for _, v in finding.excused)
            if lost == _MOST_WORKERS_LOST:
                raise _Stop
        if verdict.outcome == "pass":
            if len(self._fails) < generating.REMEMBERED:
                self._fails[case] = None
            finding.slowest_pass = max(finding.slowest_pass, verdict.seconds)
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
            timeout = min(timeout, max(_LEAST_HANG_SECONDS, 3 * self.finding.slowest_pass))
        self._fails[case] = self._again(case, self._tries, timeout)

    def _again(self, case: Case, tries: int, timeout: float | None = None) -> Verdict | None:
        """The verdict, if `case` fails in the way that the first failure did."""
        assert self._first
        for _ in range(tries):
            verdict = self._start(case, timeout or self._budget.timeout)()
            if verdict.outcome == "violation" and self._budget.excuses(verdict):
                continue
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
        if verdict and verdict.symptom == "crash":
            for suspect in self._budget.suspects(case):
                if verdict := self._again(suspect, 1):
                    finding.case, finding.verdict = suspect, verdict
                    break
        self._reset()
        return finding
