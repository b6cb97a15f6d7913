"""Where the runs of a merged report disagree, and whether they ran the same code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_dsv4.report import layout
from pytest_dsv4.report.reports import Report
from pytest_dsv4.report.results import Result


class Differences(NamedTuple):
    rows: list[tuple[str, ...]]
    """A target and a clause, then its verdict in each run."""
    notes: list[str]


def differences(report: Report, one_sided: bool = False) -> Differences:
    """With `one_sided`, to have run a check that another run did not is a difference too."""
    by_check: dict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for result in report.results:
        by_check[result.target, result.clause][result.run] = result
    rows, left_out, shared = [], 0, 0
    for check, by_run in by_check.items():
        results = [by_run.get(label) for label in report.runs]
        verdicts = [(r.outcome, r.kind) for r in results if r and r.outcome != "not-run"]
        is_one_sided = 0 < len(verdicts) < len(results)
        shared += len(verdicts) > 1
        if len(set(verdicts)) > 1 or (is_one_sided and one_sided):
            rows.append((*check, *(layout.cell(result) or "absent" for result in results)))
        else:
            left_out += is_one_sided
    notes = list(_about_the_code(report))
    if left_out:
        notes.append(f"Checks that only some runs made: {left_out}. --one-sided lists them.")
    if not rows:
        notes.append("The runs agree." if shared else "The runs have no check in common.")
    return Differences(rows, notes)


def _about_the_code(report: Report) -> Iterator[str]:
    digests: dict[str, dict[str, str]] = defaultdict(dict)
    for label, environment in report.runs.items():
        for name, digest in layout.code_of(environment).items():
            digests[name][label] = str(digest)
    for name, by_run in digests.items():
        if len(set(by_run.values())) > 1:
            each = ", ".join(f"{digest} in {label}" for label, digest in by_run.items())
            yield f"The code of {name} differs: {each}."
        elif len(by_run) > 1:
            yield f"The code of {name} is the same in {', '.join(by_run)}."
