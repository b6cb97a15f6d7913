"""Gathers a run's results as they arrive, and says what is missing or wrong with the whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from pytest_dsv4.plugin.ids import test_id
from pytest_dsv4.plugin.outline import Outline
from pytest_dsv4.plugin.settings import Settings
from pytest_dsv4.report.results import Result


class Tally:
    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.outline = outline
        self._settings = settings
        self._blanks = {test_id(blank.clause, blank.target): blank for blank in outline.blanks}
        self._found: dict[str, Result] = {}
        self._lost: set[str] = set()
        self._selected: set[str] = set()

    def select(self, ids: Iterable[str]) -> None:
        self._selected = set(ids) & self._blanks.keys()

    def add(self, result: Result) -> None:
        self._found[test_id(result.clause, result.target)] = result

    def lose(self, test: str, why: str) -> None:
        """A test failed with no result: the pytest worker that ran it is gone, or a hook broke."""
        if test in self._blanks and test not in self._found:
            self._lost.add(test)
            self.add(dataclasses.replace(self._blanks[test], outcome="error", detail=why))

    def finished(self) -> list[Result]:
        return [self._found[test] for test in self._blanks if test in self._found]

    def results(self) -> list[Result]:
        """Those that were selected but never reached are there too, as not run."""
        return [
            self._found.get(test) or dataclasses.replace(blank, detail="the run ended before it")
            for test, blank in self._blanks.items()
            if test in self._found or test in self._selected
        ]

    def partial(self, why: str) -> str | None:
        unreached = len(self._selected - self._found.keys())
        if not unreached and not self._lost:
            return None
        why = why if unreached and (why or not self._lost) else "a pytest worker was lost"
        share = f"{unreached + len(self._lost)} of {len(self.results())}"
        return f"{why or 'the run ended early'}, and {share} checks have no verdict"

    def problems(self, named_targets: bool) -> Iterator[str]:
        """What fails a run that came to its end, besides its tests."""
        results = self.finished()
        # The ini keys stand for every run, some of which select only the host's own tests.
        if not (results or named_targets or self._settings.expected):
            return
        yield from self.outline.problems
        for expectation in self._settings.expected:
            if not any(map(expectation.is_met_by, results)):
                yield f"the expected violation {expectation} was not seen"
        checked = {result.target for result in results if result.checked}
        empty = [text for text, names in self.outline.must_check.items() if not checked & {*names}]
        yield from (f"nothing was checked on {text}" for text in empty)
        if not checked and not empty:
            yield "nothing was checked"
