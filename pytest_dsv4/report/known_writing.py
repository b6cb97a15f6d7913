"""Brings a known-failures file up to date, and keeps what people wrote in it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_dsv4.core.errors import BadInput, Kind
from pytest_dsv4.core.validation import loosen, require
from pytest_dsv4.report import storage
from pytest_dsv4.report.cases import case_for
from pytest_dsv4.report.known import (
    KNOWN_FORMAT,
    MAX_KNOWN_BYTES,
    Key,
    Known,
    KnownFailures,
    keys_in,
    parse_known,
    text_of,
)
from pytest_dsv4.report.message import printable
from pytest_dsv4.report.results import Result

_FORMAT_LINE = f"format = {KNOWN_FORMAT}\n"
_NEW_FILE = f"""\
# Known failures, for `pytest -p pytest_dsv4 --dsv4-known=FILE`.
# An entry whose case passes, or that names nothing, fails the run.
{_FORMAT_LINE}"""
# An entry's table: the comments just above its header, and on to its last line of values.
_TABLE = re.compile(
    r"""(?m)(?:^[ \t]*\#.*\n)*^[ \t]*\[+[ \t]*["']?failures.*\n"""
    r"""(?:(?:^[ \t]*(?:\#.*)?\n)*^(?![ \t]*(?:\[+[ \t]*["']?failures|\#|\n)).*\n)*"""
)
# Where an exception was raised. The file is committed, and the folder is one machine's.
_FOLDER = re.compile(r"(?<= \(at )/(?!.* \(at /).*/(?=[^/]*:\d+\)$)")
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|(\#[^\n]*)''', re.DOTALL
)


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
        drafts = (_edited(text, old, new), _rewritten(text, new))
        draft = next((draft for draft in drafts if _holds(draft, new, path.parent)), None)
        if draft is None:
            raise BadInput("the new text would not load")
        require(len(draft.encode()) <= MAX_KNOWN_BYTES, f"it would pass {MAX_KNOWN_BYTES} bytes")
    storage.write_text(path, draft)
    return written, len(old.keys() - new.keys())


def _renewed(old: Known | None, result: Result, kind: Kind) -> Known:
    if old and not result.stale and result.case_origin != "known":  # it holds, and there is more
        return dataclasses.replace(old, kinds=tuple(dict.fromkeys((*old.kinds, kind))))
    first_line = _FOLDER.sub("", result.detail.partition("\n")[0])
    seen = printable(first_line)[:300].strip() or kind
    case = case_for(result.clause, result.case)
    return Known(old.reason if old else seen, (kind,), result.device, case)


def _edited(text: str, old: KnownFailures, new: KnownFailures) -> str:
    """Touches only the entries that changed, and takes each to be a table of its own."""
    waiting = {key: entry for key, entry in new.items() if entry != old.get(key)}
    changed = waiting.keys() | (old.keys() - new.keys())

    def replacement(table: re.Match[str]) -> str:
        with contextlib.suppress(BadInput, ValueError):
            (key,) = keys_in(table[0])
            if key in changed:
                renewed = _entry(key, waiting.pop(key)) if key in waiting else ""
                return "".join(_comments(table[0])) + renewed if key in new else ""
        return table[0]

    kept = _TABLE.sub(replacement, text).rstrip("\n") + "\n"
    return "\n".join((kept, *itertools.starmap(_entry, waiting.items())))


def _rewritten(text: str, new: KnownFailures) -> str:
    """For any other layout. Its comments move to the top."""
    head = "".join(_comments(text)) + _FORMAT_LINE
    return "\n".join((head, *itertools.starmap(_entry, new.items())))


def _holds(text: str, entries: KnownFailures, folder: Path) -> bool:
    try:
        return parse_known(text, folder) == entries
    except BadInput:
        return False


def _comments(text: str) -> Iterator[str]:
    return (f"{match[1]}\n" for match in _STRING_OR_COMMENT.finditer(text) if match[1])


def _entry(key: Key, known: Known) -> str:
    values = {
        "reason": known.reason,
        "kind": list(known.kinds) if known.kinds[1:] else known.kinds[0],
        "device": known.device,
        "case": loosen(known.case, defaults=False),
    }
    lines = (f"{name} = {_inline(value)}\n" for name, value in values.items() if value is not None)
    return f"[failures.{_inline(key[0])}.{_inline(key[1])}]\n{''.join(lines)}"


def _inline(value: object) -> str:
    """TOML reads JSON's numbers, booleans and strings, but for a bare DEL."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
