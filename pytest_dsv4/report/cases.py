"""The case files that `--dsv4-replay` reads."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_dsv4.core.clauses import dump_clauses_of
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.dumps import Dump
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.validation import build, require
from pytest_dsv4.report import storage
from pytest_dsv4.report.results import Result

CASE_FORMAT = 4
"""Formats 1 to 3 are the same, with fewer fields in a case."""
MAX_CASE_BYTES = 2**20


@dataclass(frozen=True)
class SavedCase:
    clause: str
    target: str
    case: Case
    inputs: str | None = None
    """The digest of its tensors, where it was found."""
    hardware: str = ""


def write_case(folder: Path, result: Result) -> Path:
    """Named after its content, so that a later run overwrites no other case."""
    identity = {"clause": result.clause, "target": result.target, "case": result.case}
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
    seen = {
        name: getattr(result, name) for name in ("kind", "detail", "hardware", "version", "inputs")
    }
    stem = re.sub(r"[^\w.-]", "_", result.clause)
    document = {"format": CASE_FORMAT, "seen": seen, **identity}
    return storage.write_json(folder / f"{stem}-{digest}.json", document)


def read_case(path: Path) -> SavedCase:
    """Its clause may be a user's own, so the run checks that once it has found those."""
    with storage.naming(f"case file {path}"):
        document = storage.read_json(path, MAX_CASE_BYTES)
        if isinstance(document, dict) and "format" in document:
            storage.check_format(document["format"], CASE_FORMAT)
        if not isinstance(document, dict) or not {"format", "clause", "target"} <= document.keys():
            raise BadInput("it is not a case file, which has format, clause, target and case")
        clause, target = document["clause"], document["target"]
        require(type(clause) is type(target) is str, "clause and target must be text")
        require("case" in document, "field 'case' is missing")
        seen = document["seen"] if isinstance(document.get("seen"), dict) else {}
        inputs = seen.get("inputs")
        case = case_for(clause, document["case"])
        return SavedCase(
            clause, target, case, inputs and str(inputs), str(seen.get("hardware", ""))
        )


def case_for(clause: str, data: object) -> Case:
    contract = find_contract(clause.partition(".")[0])
    return build(Dump if clause in dump_clauses_of(contract.name) else contract.case, data)
