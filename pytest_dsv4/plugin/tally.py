"""Gathers a run's results as they arrive, and says what is missing or wrong with the whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from pytest_dsv4.plugin.ids import test_id
from pytest_dsv4.plugin.outline import Outline
from pytest_dsv4.plugin.settings import Settings
from pytest_dsv4.report import coverage
from pytest_dsv4.report.results import Result


class Tally:
    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.outline = outline
        self._settings = settings
        self._blanks = {test_id(blank.clause, blank.target): blank for blank in outline.blanks}
        self._found: dict[str, Result] = {}
        self._lost: dict[str, str] = {}
        self._selected: set[str] = set()

    def select(self, ids: Iterable[str]) -> None:
        self._selected = set(ids) & self._blanks.keys()

    def add(self, result: Result) -> None:
        """A check may run more than once, as under `--dist=each`. A violation stands."""
        test = test_id(result.clause, result.target)
        earlier = self._found.get(test)
        if not earlier or earlier.outcome != "violation" or result.outcome == "violation":
            self._found[test] = result
            self._lost.pop(test, None)

    def skip(self, test: str, why: str) -> None:
        """The host's own hooks skipped it."""
        if test in self._blanks and test not in self._found:
            self.add(dataclasses.replace(self._blanks[test], detail=why))

    def lose(self, test: str, cause: str, detail: str) -> None:
        """A test failed with no result."""
        if test in self._blanks and test not in self._found:
            self.add(dataclasses.replace(self._blanks[test], outcome="error", detail=detail))
            self._lost[test] = cause

    def finished(self) -> list[Result]:
        return [self._found[test] for test in self._blanks if test in self._found]

    def results(self) -> list[Result]:
        """Those that were selected but never reached are there too, as not run."""
        return [
            self._found.get(test) or dataclasses.replace(blank, detail="the run ended before it")
            for test, blank in self._blanks.items()
            if test in self._found or test in self._selected
        ]

    def coverage(self) -> list[str]:
        generation = self._settings.model.generation if self._settings.model else None
        return coverage.of_a_run(self.results(), self.outline.platform, generation)

    def partial(self, why: str) -> str | None:
        unreached = len(self._selected - self._found.keys())
        if not unreached and not self._lost:
            return None
        why = why if unreached and (why or not self._lost) else min(self._lost.values())
        share = f"{unreached + len(self._lost)} of {len(self.results())}"
        return f"{why or 'the run ended early'}, and {share} checks have no verdict"

    def problems(self, named_targets: bool, resumed: bool) -> Iterator[str]:
        """What fails a run that came to its end, besides its tests.

        A `resumed` run, as under `--lf`, leaves out the targets that passed before.
        """
        results = self.finished()
        # The ini keys stand for every run, some of which select only the host's own tests.
        if not (results or named_targets or self._settings.expected):
            return
        yield from self.outline.problems
        for expectation in self._settings.expected:
            if not any(map(expectation.is_met_by, results)):
                yield f"the expected violation {expectation} was not seen"

        def unchecked(group: list[Result]) -> bool:
            return not (_check_anything(group) if group else resumed)

        groups = self.outline.must_check.items()
        empty = [t for t, names in groups if unchecked([r for r in results if r.target in names])]
        yield from (f"nothing was checked on {text}" for text in empty)
        if not empty and unchecked(results):
            yield "nothing was checked"


def _check_anything(results: list[Result]) -> bool:
    """Checks that gave the target no work count only where no other was asked for."""
    return any(r.checked and not r.idle for r in results) or all(r.checked for r in results)
