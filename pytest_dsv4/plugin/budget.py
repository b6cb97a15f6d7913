"""Shares `--dsv4-budget` among the checks, and among xdist's workers.

Before the first test reports, every check has had its profile's cases. Each test then goes on with
its own search for its share of the time that is left.
"""

from __future__ import annotations

import dataclasses
import fcntl
import math
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.plugin.plan import Check
from pytest_dsv4.plugin.runner import Runner
from pytest_dsv4.report.results import Result

_CHEAPEST = 0.005  # seconds a case. Below it, a check is favoured no further.


@dataclass(frozen=True)
class Seat:
    """One of the processes that share a budget."""

    folder: Path
    """They all see it."""
    number: int = 0
    count: int = 1


class Sharing:
    def __init__(
        self, runner: Runner, seconds: float, seat: Seat, selected: Callable[[], Sequence[Check]]
    ) -> None:
        self._runner, self._left, self._seat, self._selected = runner, seconds, seat, selected
        self._minimums: dict[Check, tuple[str, Result]] | None = None
        self._claims: dict[str, float] = {}

    def run(self, check: Check) -> Result:
        if self._minimums is None:
            self._minimums = self._give_minimums(self._selected())
        if check not in self._minimums:
            return self._runner.run(check)
        name, first = self._minimums.pop(check)
        share = self._take_share(name)
        if not share or share < _cost(first):
            return first
        more = self._runner.run(check, more_seconds=share)
        self._left -= more.search_seconds
        if more.exhausted and not more.cases:
            return dataclasses.replace(first, exhausted=True)
        return dataclasses.replace(
            more,
            cases=first.cases + more.cases,
            seconds=round(first.seconds + more.seconds, 2),
            search_seconds=round(first.search_seconds + more.search_seconds, 3),
            simulated=sorted({*first.simulated, *more.simulated}),
            idle=first.idle and more.idle,
        )

    def _give_minimums(self, checks: Sequence[Check]) -> dict[Check, tuple[str, Result]]:
        """Each process starts at a place of its own, so that few of them load any one target."""
        start = len(checks) * self._seat.number // self._seat.count
        for number in (*range(start, len(checks)), *range(start)):
            self._minimum(str(number), checks[number], wait=False)
        minimums, spent = {}, Counter[int]()
        for number, check in enumerate(checks):
            seat, result = pickle.loads(self._minimum(name := str(number), check, wait=True))
            minimums[check], self._claims[name] = (name, result), _claim(result)
            spent[seat] += result.search_seconds
        self._left -= max(spent.values(), default=0)  # the others have waited for that one
        return minimums

    def _minimum(self, name: str, check: Check, wait: bool) -> bytes:
        """A process that dies lets go of its lock, and another runs its check."""
        with (self._seat.folder / name).open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
            except BlockingIOError:
                return b""
            file.seek(0)
            if not (kept := file.read()):
                file.write(kept := pickle.dumps((self._seat.number, self._runner.run(check))))
            return kept

    def _take_share(self, name: str) -> float:
        """Of what is left now, so that time which one check cannot use passes to the next."""
        if not (own := self._claims[name]) or self._left <= 0:
            return 0
        taken = {path.stem for path in self._seat.folder.glob("*.taken")}
        others = sum(self._claims[other] for other in self._claims.keys() - {name, *taken})
        (self._seat.folder / f"{name}.taken").touch()
        return self._left * min(1, self._seat.count * own / (own + others))


def _cost(result: Result) -> float:
    return result.search_seconds / max(1, result.cases)


def _claim(result: Result) -> float:
    """A check that is four times as cheap gets twice the time, and so eight times the cases."""
    has_entry = result.reason is not None
    if result.outcome != "pass" or result.fails_run or result.exhausted or result.idle or has_entry:
        return 0
    return find_clause(result.clause).weight / math.sqrt(max(_CHEAPEST, _cost(result)))
