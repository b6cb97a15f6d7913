"""Known failures: a TOML file with one table for each target and clause."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_dsv4.core.contracts import Case, Device
from pytest_dsv4.core.errors import BadInput, Kind, unknown
from pytest_dsv4.core.plain import build, loosen, require
from pytest_dsv4.report import storage
from pytest_dsv4.report.cases import case_for, read_case
from pytest_dsv4.report.message import printable
from pytest_dsv4.report.results import Result

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KNOWN_FORMAT = 1
MAX_KNOWN_BYTES = 2**20

_NEW_FILE = """\
# Known failures, for `pytest -p pytest_dsv4 --dsv4-known=FILE`.
# An entry whose case passes, or that names nothing, fails the run.
format = 1
"""
# The parser's time and memory grow with the square of a key's parts.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]{0,200}"|'[^'\n]{0,200}')[ \t]*){200}""")


@dataclass(frozen=True)
class _Fields:
    reason: str
    kind: Kind = "wrong"
    device: Device | None = None


@dataclass(frozen=True)
class Known:
    reason: str
    kind: Kind
    device: Device | None
    """Where the case must still fail. None for everywhere."""
    case: Case


KnownFailures = dict[tuple[str, str], Known]
"""By target and clause."""


def read_known(path: Path) -> KnownFailures:
    with storage.naming(f"known-failures file {path}"):
        document = _parse(_text_of(path))
        require("format" in document, "it is empty or cut short, or lacks the line `format = 1`")
        storage.check_format(document["format"], KNOWN_FORMAT)
        for key in document.keys() - {"format", "failures"}:
            raise BadInput(unknown("key", key, ("format", "failures")))
        known: KnownFailures = {}
        for target, clause, table, key in _entries(document):
            with storage.naming(f"{clause} on {target}"):
                require((target, clause) not in known, "it is listed twice")
                known[target, clause] = _entry(clause, table[key], path.parent)
        return known


def _text_of(path: Path) -> str:
    return re.sub(r"\r\n?", "\n", storage.read_text(path, MAX_KNOWN_BYTES))


def _parse(text: str) -> dict[str, Any]:
    require(not _ENDLESS_KEY.search(text), "a key has too many parts")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as problem:
        curly = "; its curly quotes must be straight" if re.search("[\u201c\u201d]", text) else ""
        raise BadInput(f"it is not TOML, or is cut short: {problem}{curly}") from None


def _entries(document: Any) -> Iterator[tuple[str, str, Any, str]]:
    """Each target and clause, and the table and key under which its entry stands."""
    shape = 'each entry is a table such as [failures."my_topk"."topk.exact-set"]'
    failures = document.get("failures", {})
    require(isinstance(failures, dict), shape)
    for target, clauses in failures.items():
        require(isinstance(clauses, dict), shape)
        for key, entry in clauses.items():
            require(isinstance(entry, dict), shape)
            if "." in key:
                yield target, key, clauses, key
                continue
            for name in entry:  # without quotes, the dot in a clause's id nests two tables
                require(isinstance(entry[name], dict), shape)
                yield target, f"{key}.{name}", entry, name


def _entry(clause: str, entry: dict[str, object], folder: Path) -> Known:
    fields = build(_Fields, {k: v for k, v in entry.items() if k != "case"}, "key")
    require(fields.reason.strip(), "its reason is empty")
    require("case" in entry, "key 'case' is missing")
    given = entry["case"]
    if isinstance(given, str):
        require("\0" not in given, "case is not a path")
        given = loosen(read_case(folder / given.replace("\\", "/")).case)
    return Known(fields.reason, fields.kind, fields.device, case_for(clause, given))


def update_known(path: Path, results: Sequence[Result]) -> tuple[int, int]:
    """Add or renew an entry for each violation, and drop those that pass. Returns both counts.

    Comments, reasons, and the entries that this run did not check, are kept.
    """
    import tomlkit  # only this command needs it

    document = tomlkit.parse(_text_of(path) if path.exists() else _NEW_FILE)
    places = {(target, clause): (table, key) for target, clause, table, key in _entries(document)}
    written = dropped = 0
    for result in results:
        place = places.get((result.target, result.clause))
        if result.outcome == "violation" and not result.is_control:
            if place is None:
                failures = document.setdefault("failures", tomlkit.table(is_super_table=True))
                table = failures.setdefault(result.target, tomlkit.table(is_super_table=True))
                table[result.clause] = {"reason": printable(result.detail.partition("\n")[0])[:300]}
                place = table, result.clause
            case = _inline(loosen(case_for(result.clause, result.case), defaults=False))
            entry = place[0][place[1]]
            entry.update(kind=result.kind, device=result.device, case=tomlkit.value(case))
            written += 1
        elif place and result.stale:
            del place[0][place[1]]
            dropped += 1
    text = tomlkit.dumps(document)
    with storage.naming(f"{path} was left as it was, since the new text would not load"):
        require(len(text.encode()) <= MAX_KNOWN_BYTES, f"it passes {MAX_KNOWN_BYTES} bytes")
        _parse(text)
    storage.write_text(path, text)
    return written, dropped


def _inline(value: object) -> str:
    """On one line, so that an entry stays four lines long. A case's strings are plain words."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
