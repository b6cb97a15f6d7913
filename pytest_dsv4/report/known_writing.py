"""Brings a known-failures file up to date, and keeps what people wrote in it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_dsv4.core.errors import BadInput, Kind
from pytest_dsv4.core.validation import require
from pytest_dsv4.report import known_editing, storage
from pytest_dsv4.report.cases import case_for
from pytest_dsv4.report.known import (
    KNOWN_FORMAT,
    MAX_KNOWN_BYTES,
    Known,
    KnownFailures,
    parse_known,
    text_of,
)
from pytest_dsv4.report.message import printable
from pytest_dsv4.report.results import Result

_NEW_FILE = f"""\
# Known failures, for `pytest -p pytest_dsv4 --dsv4-known=FILE`.
# An entry whose case passes, or that names nothing, fails the run.
format = {KNOWN_FORMAT}
"""
# Where an exception was raised. The file is committed, and the folder is one machine's.
_FOLDER = re.compile(r"(?<= \(at )/(?!.* \(at /).*/(?=[^/]*:\d+\)$)")


def update_known(path: Path, results: Sequence[Result]) -> tuple[int, int]:
    """Add or renew an entry for each violation, and drop the stale ones. Returns both counts."""
    with storage.naming(f"{path} was left as it was"):
        text = text_of(path).rstrip("\n") + "\n" if path.exists() else _NEW_FILE
        old = parse_known(text, path.parent)
        new, written = dict(old), 0
        for result in results:
            key = (result.target, result.clause)
            if result.outcome == "violation" and result.kind and not result.is_control:
                new[key] = _renewed(old.get(key), result, result.kind)
                written += 1
            elif result.stale:
                new.pop(key, None)
            elif key in old and _settles(old[key], result):
                new[key] = dataclasses.replace(old[key], symptoms=tuple(result.entry_symptoms))
                written += 1
        drafts = (known_editing.edited(text, old, new), known_editing.rewritten(text, new))
        draft = next((draft for draft in drafts if _holds(draft, new, path.parent)), None)
        if draft is None:
            raise BadInput("the new text would not load")
        require(len(draft.encode()) <= MAX_KNOWN_BYTES, f"it would pass {MAX_KNOWN_BYTES} bytes")
    storage.write_text(path, draft)
    return written, len(old.keys() - new.keys())


def _settles(entry: Known, result: Result) -> bool:
    """Whether the run has found the symptom of an entry that has none."""
    return entry.is_at_home(result.device) and bool(result.entry_symptoms) and not entry.symptoms


def _renewed(old: Known | None, result: Result, kind: Kind) -> Known:
    symptoms = (result.symptom or kind, *result.other_symptoms)
    # Another device can show the same fault in another way, so it only adds to an entry.
    on_its_case = (
        result.case_origin == "known" and old is not None and old.is_at_home(result.device)
    )
    if old and not result.stale and (kind in old.kinds or not on_its_case):  # there is more to it
        listed = old.symptoms or result.entry_symptoms
        # Until its own case has failed, it is not known what an entry with none must list.
        symptoms = tuple(dict.fromkeys((*listed, *symptoms))) if listed or on_its_case else ()
        kinds = tuple(dict.fromkeys((*old.kinds, kind)))
        return dataclasses.replace(old, kinds=kinds, symptoms=symptoms)
    first_line = _FOLDER.sub("", result.detail.partition("\n")[0])
    seen = printable(first_line)[:300].strip() or kind
    case = case_for(result.clause, result.case)
    return Known(old.reason if old else seen, (kind,), result.device, case, symptoms)


def _holds(text: str, entries: KnownFailures, folder: Path) -> bool:
    try:
        return parse_known(text, folder) == entries
    except BadInput:
        return False
