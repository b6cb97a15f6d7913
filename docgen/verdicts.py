"""The table of verdicts on releases, from `releases/verdicts.json`, a digest of real reports."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from pytest_dsv4.core.validation import build, loosen, require
from pytest_dsv4.report.known import read_known
from pytest_dsv4.report.markdown import code, table
from pytest_dsv4.report.reports import Report
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.serving import engines, serving_of

DIGEST = Path(__file__).parents[1] / "releases" / "verdicts.json"
KNOWN = DIGEST.with_name("known")

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "flashinfer": "FlashInfer"}
_HEAD = """\
# Verdicts on releases

## Fix these first

These are the violations in the newest releases on input that serving really sends, with the default
paths first. [Findings](findings.md#required-findings) gives the configuration that meets each."""
_ALL = """\
## Every verdict

A **broken promise** is a violation of a `required` or a `claimed` clause. The last column holds the
`hardened` ones: input that the engine never promised to take. The kind is `wrong`, unless one is
given. A target with no row for some hardware has not run there. [Findings](findings.md)
explains the violations, and how to remake this table."""


@dataclass(frozen=True)
class Row:
    """What one report says of one target."""

    release: str
    hardware: str
    target: str
    profile: str
    clauses: int
    cases: int
    broken: dict[str, str]
    """The kind of each violation, by clause."""
    hardened: dict[str, str] | None
    """None if no such clause ran."""

    @property
    def place(self) -> tuple[int, Version, str, str]:
        engine, version = self.release.split()
        return list(_ENGINES).index(engine), Version(version), self.hardware, self.target


def read_rows() -> list[Row]:
    return [build(Row, row) for row in json.loads(DIGEST.read_text())]


def record(reports: Iterable[Report]) -> None:
    """Each target that a report checked replaces its row."""
    rows = {row.place: row for row in (*read_rows(), *itertools.chain(*map(rows_of, reports)))}
    lines = (json.dumps(loosen(rows[place])) for place in sorted(rows))
    DIGEST.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def rows_of(report: Report) -> Iterator[Row]:
    by_target = defaultdict(list)
    for result in report.results:
        require(result.outcome != "error", f"{result.target} has an error: {result.detail}")
        if result.checked and result.target.partition("/")[0] in _ENGINES and result.version:
            by_target[result.run, result.version, result.hardware, result.target].append(result)
    for (run, release, hardware, target), results in by_target.items():
        environment = report.runs[run]
        require(not environment.get("partial"), f"the report on {release} is partial")
        hardened = [result for result in results if result.level == "hardened"]
        yield Row(
            release,
            hardware,
            target,
            environment["profile"],
            clauses=len(results),
            cases=sum(result.cases for result in results),
            broken=_violations([result for result in results if result.level != "hardened"]),
            hardened=_violations(hardened) if hardened else None,
        )


def _violations(results: Sequence[Result]) -> dict[str, str]:
    return {result.clause: result.kind for result in results if result.kind}


def pages() -> dict[str, str]:
    alike: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in read_rows():
        engine, version = row.release.split()
        hardware = row.hardware.split()[1] if row.hardware.startswith("NVIDIA") else row.hardware
        verdicts = _listed(row.broken), _listed(row.hardened)
        shown = (f"{_ENGINES[engine]} {version}", hardware, row.profile, *verdicts)
        alike[shown].append(row)
    lines = (
        (
            release,
            hardware,
            ", ".join(code(row.target.partition("/")[2]) for row in rows),
            f"{profile}: {sum(r.clauses for r in rows)}, {sum(r.cases for r in rows):,}",
            *verdicts,
        )
        for (release, hardware, profile, *verdicts), rows in alike.items()
    )
    head = ("Release", "Hardware", "Targets", "Profile: checks, cases")
    first = table(("Release", "Path", "Targets", "Clauses", "What happens"), _first_to_fix())
    every = table((*head, "Broken promises", "Never promised"), lines)
    return {"verdicts.md": "\n\n".join((_HEAD, first, _ALL, every))}


def _first_to_fix() -> Iterator[tuple[str, ...]]:
    """One line for each reason in the shipped known failures that a broken promise has."""
    causes: dict[tuple[bool, str, str], list[tuple[str, str]]] = defaultdict(list)
    for engine, name in _ENGINES.items():
        tabled = serving_of(engine).kernel if engine in engines() else ()
        defaults = {target for kernel in tabled for target in kernel.targets}
        for path in KNOWN.glob(f"{engine}-*.toml"):
            version, known = path.stem.partition("-")[2], read_known(path)
            for row in (row for row in read_rows() if row.release == f"{engine} {version}"):
                for clause in row.broken:
                    reason = known[row.target, clause].reason
                    cause = (row.target not in defaults, f"{name} {version}", reason)
                    causes[cause].append((row.target, clause))
    for cause in sorted(causes, key=lambda cause: cause[0]):
        targets, clauses = (dict.fromkeys(names) for names in zip(*causes[cause], strict=True))
        yield (
            cause[1],
            "not a default" if cause[0] else "default",
            ", ".join(code(target.partition("/")[2]) for target in targets),
            ", ".join(map(code, clauses)),
            cause[2],
        )


def _listed(violations: dict[str, str] | None) -> str:
    if violations is None:
        return "not checked"
    kinds = {clause: "" if kind == "wrong" else f" ({kind})" for clause, kind in violations.items()}
    return ", ".join(code(clause) + kind for clause, kind in kinds.items()) or "none"
