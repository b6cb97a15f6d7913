"""`report.json`, and the case files that `--dsv4-replay` reads."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_dsv4.core.clauses import clauses_of
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.errors import BadInput, unknown
from pytest_dsv4.core.plain import build, require
from pytest_dsv4.report.results import Result

REPORT_FORMAT = 1
CASE_FORMAT = 1
MAX_CASE_BYTES = 2**20


@dataclass(frozen=True)
class SavedCase:
    clause: str
    target: str
    case: Case


def write_report(
    folder: Path, environment: Mapping[str, object], results: Sequence[Result]
) -> Path:
    document = {
        "format": REPORT_FORMAT,
        "environment": environment,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return _write(folder / "report.json", document)


def write_case(folder: Path, result: Result) -> Path:
    """Named after its content, so that a later run overwrites no other case."""
    identity = {"clause": result.clause, "target": result.target, "case": result.case}
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
    seen = {"kind": result.kind, "detail": result.detail, "hardware": result.hardware}
    document = {"format": CASE_FORMAT, "seen": {**seen, "version": result.version}, **identity}
    stem = re.sub(r"[^\w.-]", "_", result.clause)
    return _write(folder / f"{stem}-{digest}.json", document)


def _write(path: Path, document: object) -> Path:
    """Whole or not at all, so that a failure leaves the last good file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def read_case(path: Path) -> SavedCase:
    try:
        return _parse_case(_read_json(path))
    except BadInput as problem:
        raise BadInput(f"case file {path}: {problem}") from None


def _read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CASE_BYTES + 1)
    except OSError as problem:
        raise BadInput(str(problem.strerror)) from None
    require(len(data) <= MAX_CASE_BYTES, f"it is larger than the limit of {MAX_CASE_BYTES} bytes")
    try:
        return json.loads(data)  # from bytes, it takes UTF-8, -16 and -32, with or without a BOM
    except (ValueError, RecursionError) as problem:
        raise BadInput(f"it is not JSON, or is cut short: {problem}") from None


def _parse_case(document: object) -> SavedCase:
    if not isinstance(document, dict) or not {"format", "clause", "target"} <= document.keys():
        raise BadInput("it is not a case file, which has format, clause, target and case")
    version, clause, target = document["format"], document["clause"], document["target"]
    require(type(version) is int and version >= 1, "format must be a whole number from 1")
    require(
        version <= CASE_FORMAT,
        f"it has format {version}, and this release reads up to {CASE_FORMAT}; upgrade pytest-dsv4",
    )
    require(isinstance(clause, str) and isinstance(target, str), "clause and target must be text")
    contract = find_contract(clause.partition(".")[0])
    if clause not in clauses_of(contract.name):
        raise BadInput(unknown("clause", clause, clauses_of(contract.name)))
    require("case" in document, "field 'case' is missing")
    return SavedCase(clause, target, build(contract.case, document["case"]))
