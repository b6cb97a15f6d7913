"""Known failures: a TOML file with one table for each target and clause."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_dsv4.core.contracts import Case
from pytest_dsv4.core.errors import BadInput, Kind, unknown
from pytest_dsv4.core.targets import Device, require_device
from pytest_dsv4.core.validation import build, loosen, require
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.report import storage
from pytest_dsv4.report.cases import case_for, read_case

KNOWN_FORMAT = 4
"""Formats 2 and 3 are the same, with fewer fields in a case. Format 1 lacks `symptom` too."""
MAX_KNOWN_BYTES = 2**20

# The parser's time and memory grow with the square of a key's parts.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]{0,200}"|'[^'\n]{0,200}')[ \t]*){200}""")


@dataclass(frozen=True)
class _Fields:
    reason: str
    kind: tuple[Kind, ...] = ("wrong",)
    symptom: tuple[str, ...] = ()
    device: Device | None = None


@dataclass(frozen=True)
class Known:
    reason: str
    kinds: tuple[Kind, ...]
    """One fault may show in several ways, as a read out of range does."""
    device: Device | None
    """Where the case must still fail. None for everywhere."""
    case: Case
    symptoms: tuple[str, ...] = ()
    """The name of a kind stands for all its symptoms. With none, `case` decides."""
    shipped_for: str | None = None
    """The release, if the package holds this entry. Nobody can edit it, so it is never stale."""

    def is_at_home(self, device: Device) -> bool:
        return self.device in (None, device)

    def excuses(self, verdict: Verdict) -> bool:
        """A hang or a crash has no symptom but its kind."""
        names = {verdict.symptom, verdict.kind}
        listed = not self.symptoms or len(names) == 1 or not names.isdisjoint(self.symptoms)
        return verdict.kind in self.kinds and listed

    def with_symptom_of(self, pinned: Verdict) -> Known | None:
        """The entry, given the verdict on its case. None if that is not the failure it lists."""
        if not self.excuses(pinned):
            return None
        if self.symptoms:
            return self
        if pinned.kind == "wrong" and _wording(self.reason) not in (None, _wording(pinned.detail)):
            return None
        other_kinds = (kind for kind in self.kinds if kind != pinned.kind)
        return dataclasses.replace(self, symptoms=(str(pinned.symptom), *other_kinds))


def _wording(text: str) -> list[str] | None:
    """The first words of an oracle's message. Left as a reason, they tell the symptom it had."""
    seen = re.match(r"(?:(?:replay|step|of step) \d+, )*row \d+: (.*)", text)
    return re.findall("[a-z]{2,}", seen[1])[:2] if seen else None


Key = tuple[str, str]
"""A target and a clause."""
KnownFailures = dict[Key, Known]


def read_known(path: Path) -> KnownFailures:
    with storage.naming(f"known-failures file {path}"):
        return parse_known(text_of(path), path.parent)


def text_of(path: Path) -> str:
    return re.sub(r"\r\n?", "\n", storage.read_text(path, MAX_KNOWN_BYTES))


def parse_known(text: str, folder: Path) -> KnownFailures:
    """`folder` is what the paths of case files are relative to."""
    document = _parse(text)
    lacks = f"lacks the line `format = {KNOWN_FORMAT}`"
    require("format" in document, f"it is empty or cut short, or {lacks}")
    storage.check_format(document["format"], KNOWN_FORMAT)
    for name in document.keys() - {"format", "failures"}:
        raise BadInput(unknown("key", name, ("format", "failures")))
    known: KnownFailures = {}
    for (target, clause), entry in _entries(document):
        with storage.naming(f"{clause} on {target}"):
            require((target, clause) not in known, "it is listed twice")
            known[target, clause] = _entry(clause, entry, folder)
    return known


def _parse(text: str) -> dict[str, Any]:
    require(not _ENDLESS_KEY.search(text), "a key has too many parts")
    try:
        return storage.parse_toml(text)
    except (ValueError, RecursionError) as problem:
        curly = "; its curly quotes must be straight" if re.search("[\u201c\u201d]", text) else ""
        raise BadInput(f"it is not TOML, or is cut short: {problem}{curly}") from None


def _entries(document: Any) -> Iterator[tuple[Key, dict[str, object]]]:
    shape = 'each entry is a table such as [failures."my_topk"."topk.exact-set"]'
    failures = document.get("failures", {})
    require(isinstance(failures, dict), shape)
    for target, clauses in failures.items():
        require(isinstance(clauses, dict), shape)
        for key, entry in clauses.items():
            require(isinstance(entry, dict), shape)
            if "." in key:
                yield (target, key), entry
                continue
            for name in entry:  # without quotes, the dot in a clause's id nests two tables
                require(isinstance(entry[name], dict), shape)
                yield (target, f"{key}.{name}"), entry[name]


def _entry(clause: str, entry: dict[str, object], folder: Path) -> Known:
    fields = build(_Fields, {k: v for k, v in entry.items() if k != "case"}, "key")
    require(fields.reason.strip(), "its reason is empty")
    if fields.device is not None:
        require_device("device", fields.device)
    require(fields.kind, "its list of kinds is empty")
    require(entry.get("symptom") != [] and all(fields.symptom), "its symptom is empty")
    require("case" in entry, "key 'case' is missing")
    given = entry["case"]
    if isinstance(given, str):
        require("\0" not in given, "case is not a path")
        given = loosen(read_case(folder / given.replace("\\", "/")).case)
    return Known(fields.reason, fields.kind, fields.device, case_for(clause, given), fields.symptom)
