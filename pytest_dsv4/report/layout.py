"""What every rendering of a report shows, as rows of plain text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_dsv4.core.clauses import LEVELS
from pytest_dsv4.report.findings import Finding
from pytest_dsv4.report.reports import Environment, Report
from pytest_dsv4.report.results import Result

Column = tuple[str, str]
"""A target, and the label of a run."""
FINDINGS_HEAD = ("No.", "Standing", "Path and level", "Where", "What")

_MOST_SEEN = 300


@dataclass(frozen=True)
class Grid:
    """One contract's clauses by targets."""

    contract: str
    levels: dict[str, str]
    """By clause, the required ones first."""
    columns: list[Column]
    cells: dict[tuple[str, Column], Result]
    serves: dict[str, str]
    """By target; empty where that is not said."""

    def cell(self, clause: str, column: Column) -> str:
        """A finding says so where its level is not its clause's."""
        result = self.cells.get((clause, column))
        is_milder = result and result.kind and result.level != self.levels[clause]
        return cell(result) + " (hardened)" * bool(is_milder)


def grids(results: Sequence[Result]) -> Iterator[Grid]:
    """Without the controls, and the targets on which nothing ran."""
    ran = {(r.contract, r.target) for r in results if r.outcome != "not-run" and not r.is_control}
    by_contract = defaultdict(list)
    for result in results:
        if (result.contract, result.target) in ran and not result.is_control:
            by_contract[result.contract].append(result)
    for contract, group in by_contract.items():
        ranked = sorted(group, key=lambda result: list(LEVELS).index(result.level))
        levels: dict[str, str] = {}
        for result in ranked:
            levels.setdefault(result.clause, result.level)
        targets = list(dict.fromkeys(result.target for result in group))
        columns = dict.fromkeys((result.target, result.run) for result in group)
        yield Grid(
            contract,
            levels,
            sorted(columns, key=lambda column: targets.index(column[0])),
            {(result.clause, (result.target, result.run)): result for result in group},
            {result.target: result.serves or "" for result in group},
        )


def cell(result: Result | None) -> str:
    """In capitals if it fails the run."""
    if result is None:
        return ""
    if result.stale and result.outcome != "violation":
        return "STALE ENTRY"
    if result.expected or result.outcome == "known":
        return f"{'expected' if result.expected else 'known'} {result.kind}"
    if result.outcome == "pass":
        return f"pass {result.cases}"
    return "-" if result.outcome == "not-run" else (result.kind or "error").upper()


def control_rows(results: Sequence[Result]) -> list[tuple[str, str, str]]:
    rows = []
    for result in filter(lambda result: result.is_control, results):
        if result.outcome == "violation":
            verdict = "WRONG KIND:" if result.fails_run else "caught:"
            text = f"{verdict} {result.kind}, at case {result.cases}"
            text += f", blaming {result.blamed}" if result.blamed else ""
        else:
            text = {"pass": "SURVIVED", "error": "ERROR"}.get(result.outcome, "-")
        rows.append((name_of(result), result.clause, text))
    return rows


def name_of(result: Result) -> str:
    return f"{result.target} in {result.run}" if result.run else result.target


def finding_rows(findings: Sequence[Finding]) -> list[tuple[str, ...]]:
    return [
        (str(number), each.standing, each.labels, each.place, each.seen[:_MOST_SEEN])
        for number, each in enumerate(findings, 1)
    ]


def _wholly_unrun(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """By contract and target, where no clause ran."""
    groups = defaultdict(list)
    for result in results:
        if not result.is_control:
            groups[result.contract, name_of(result)].append(result)
    return {key: own for key, own in groups.items() if all(r.outcome == "not-run" for r in own)}


def unrun_targets(results: Sequence[Result]) -> list[tuple[str, str, str, str]]:
    """Each target on which nothing ran, its contract, what it serves, and the commonest reason."""
    return [
        (name, contract, own[0].serves or "", Counter(r.detail for r in own).most_common(1)[0][0])
        for (contract, name), own in _wholly_unrun(results).items()
    ]


def not_run(results: Sequence[Result]) -> dict[str, dict[str, list[str]]]:
    """Of the other targets. By reason, then by a wording of the clauses: the targets."""
    clauses: dict[tuple[str, str], list[str]] = defaultdict(list)
    unrun = _wholly_unrun(results)
    for result in results:
        if result.outcome == "not-run" and (result.contract, name_of(result)) not in unrun:
            clauses[result.detail, name_of(result)].append(result.clause)
    grouped: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (reason, target), ids in clauses.items():
        grouped[reason][", ".join(ids) if len(ids) <= 6 else f"{len(ids)} clauses"].append(target)
    return grouped


def simulated(results: Sequence[Result]) -> dict[str, list[str]]:
    targets: dict[str, dict[str, None]] = defaultdict(dict)
    for result in results:
        for what in result.simulated:
            targets[what][name_of(result)] = None
    return {what: list(names) for what, names in targets.items()}


def _target_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """Each target that ran: what it serves, its version, its code path, and what it declares."""
    rows = {}
    for result in results:
        if result.checked and not result.is_control:
            declared = ", ".join(f"{name}={value}" for name, value in result.declared.items())
            about = (result.serves, result.version, result.path, declared)
            row = (name_of(result), *(text or "" for text in about))
            rows[result.contract, row[0]] = row
    return list(rows.values())


def spending(results: Sequence[Result]) -> str:
    searched, whole = sum(r.search_seconds for r in results), sum(r.seconds for r in results)
    return (
        f"the checks searched for {searched:.1f} s, over all processes; "
        f"loading and shrinking took {max(0, whole - searched):.1f} s more"
    )


def _budget_rows(report: Report) -> list[tuple[str, ...]]:
    """The dearest check first."""
    own = (r for r in report.results if r.cases and report.runs[r.run].get("budget"))
    return [
        (name_of(r), r.clause, f"{r.search_seconds:.2f}", f"{r.cases}{', all' * r.exhausted}")
        for r in sorted(own, key=lambda result: -result.search_seconds)
    ]


def appendices(report: Report) -> Iterator[tuple[str, Sequence[str], Sequence[Sequence[str]]]]:
    """The tables that close a report: the title, the head and the rows of each that has any."""
    results = report.results
    unrun = [
        (reason, clauses, ", ".join(targets))
        for reason, alike in not_run(results).items()
        for clauses, targets in alike.items()
    ]
    stand_ins = [(what, ", ".join(targets)) for what, targets in simulated(results).items()]
    idle = unrun_targets(results)
    tables: list[tuple[str, Sequence[str], Sequence[Sequence[str]]]] = [
        (
            "Targets that did not run",
            ("Target", "Contract", "Serves", "Why"),
            idle,
        ),
        ("Controls", ("Control", "Clause", "Result"), control_rows(results)),
        ("Budget", ("Target", "Clause", "Seconds", "Cases"), _budget_rows(report)),
        ("Not run", ("Why", "Clauses", "Targets"), unrun),
        ("Simulated", ("What", "Targets"), stand_ins),
        ("Targets", ("Target", "Serves", "Version", "Code", "Declares"), _target_rows(results)),
    ]
    return (table for table in tables if table[2])


def tally(results: Sequence[Result]) -> str:
    def word(result: Result) -> str:
        if result.is_control and result.outcome == "violation" and not result.fails_run:
            return "caught"
        if result.stale or (result.is_control and result.outcome == "pass"):
            return "stale" if result.stale else "survived"
        return "expected" if result.expected else result.outcome

    counts = Counter(map(word, results))
    listed = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    return f"{listed or 'no results'}; {sum(result.cases for result in results):,} cases"


def warnings(report: Report) -> Iterator[str]:
    """What makes a run less than it seems."""
    for label, environment in report.runs.items():
        where = f"{label}: " if label else ""
        if partial := environment.get("partial"):
            yield f"{where}This report is partial: {partial}."
        for problem in _listed(environment.get("problems")):
            yield f"{where}The run failed: {problem}."


def conditions(environment: Environment, results: Sequence[Result]) -> list[tuple[str, str]]:
    """`results` are the run's own, which know the hardware of each worker."""
    if "hardware" not in environment:  # it ended before it had a device
        return [(name.title(), str(environment.get(name))) for name in ("command", "finished")]
    versions = environment.get("versions")
    pairs = versions.items() if isinstance(versions, dict) else ()
    engines = dict.fromkeys(filter(None, (result.version for result in results)))
    hardware = dict.fromkeys(result.hardware for result in results) or [environment.get("hardware")]
    pinned = "" if environment.get("pinned", True) else ", no pinned examples"
    pinned += f", model {environment['model']}" if environment.get("model") else ""
    budget = environment.get("budget")
    return [
        ("Hardware", ", ".join(map(str, hardware))),
        ("Versions", ", ".join((*engines, *(f"{name} {version}" for name, version in pairs)))),
        ("Profile", f"{environment.get('profile')}, seed {environment.get('seed')}{pinned}"),
        *[("Budget", f"{budget} s; {spending(results)}")] * bool(budget),
        ("Command", str(environment.get("command"))),
        ("Finished", str(environment.get("finished"))),
        ("Results", tally(results)),
        *(("Coverage", line) for line in coverage_of(environment)),
        *(("Code", f"{name} {digest}") for name, digest in code_of(environment).items()),
    ]


def code_of(environment: Environment) -> dict[str, object]:
    """A digest for each engine, or other source of targets."""
    return code if isinstance(code := environment.get("code"), dict) else {}


def context(report: Report) -> list[str]:
    """What to read the findings by: how much was checked, and which failures count as known."""
    return [
        f"{label}: " * bool(label) + str(line).partition("; not checked: ")[0]
        for label, environment in report.runs.items()
        for line in (*coverage_of(environment), *_listed(environment.get("shipped")))
    ]


def coverage_of(environment: Environment) -> list[str]:
    return [str(line) for line in _listed(environment.get("coverage"))]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
