"""Changes the text of a known-failures file, and keeps its comments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import tomlkit
from tomlkit.container import Container
from tomlkit.items import AbstractTable, AoT, Array, Comment, Item, Table, Whitespace

from pytest_dsv4.core.validation import loosen
from pytest_dsv4.report.known import KNOWN_FORMAT, Key, Known, KnownFailures


def edited(text: str, old: KnownFailures, new: KnownFailures) -> str:
    """Touches only the entries that changed, and takes each to be a table of its own."""
    waiting = {key: entry for key, entry in new.items() if entry != old.get(key)}
    changed, document = waiting.keys() | (old.keys() - new.keys()), tomlkit.parse(text)
    if any(entry.symptoms for entry in waiting.values()):
        document["format"] = KNOWN_FORMAT
    for container, position, key in list(_tables_of(changed, document)):
        table = container.body[position][1]
        after = "".join(_closing_lines(table))  # they are about what follows
        inside = "".join(comment for comment in _comments(table) if comment not in after)
        renewed = inside * (key in new) + (_entry(key, waiting.pop(key)) if key in waiting else "")
        container.body[position] = (None, Whitespace(renewed + after))
    kept = document.as_string().rstrip("\n") + "\n"
    return "\n".join((kept, *itertools.starmap(_entry, waiting.items())))


def rewritten(text: str, new: KnownFailures) -> str:
    """For any other layout. Its comments move to the top."""
    comments = (comment for _, item in tomlkit.parse(text).body for comment in _comments(item))
    head = "".join(comments) + f"format = {KNOWN_FORMAT}\n"
    return "\n".join((head, *itertools.starmap(_entry, new.items())))


def _tables_of(
    keys: set[Key], container: Container, path: tuple[str, ...] = ()
) -> Iterator[tuple[Container, int, Key]]:
    for position, (name, item) in enumerate(container.body):
        if name and isinstance(item, Table):
            _, *names = here = (*path, name.key)
            if names and (key := (names[0], ".".join(names[1:]))) in keys:
                yield container, position, key
            else:
                yield from _tables_of(keys, item.value, here)


def _parts(item: Item) -> list[Item]:
    if isinstance(item, AbstractTable):
        return [part for _, part in item.value.body]
    return list(item.body) if isinstance(item, AoT) else []


def _closing_lines(item: Item) -> list[str]:
    """The comments and blank lines after a table's last value."""
    lines: list[str] = []
    for part in reversed(_parts(item)):
        if not isinstance(part, Comment | Whitespace):
            return _closing_lines(part) + lines if isinstance(part, Table | AoT) else lines
        lines.insert(0, part.as_string())
    return lines


def _comments(item: Item) -> Iterator[str]:
    if not isinstance(item, Whitespace) and item.trivia.comment:
        yield f"{item.trivia.comment}\n"
    # An array lists its comments nowhere else.
    for part in item._iter_items() if isinstance(item, Array) else _parts(item):
        yield from _comments(part)


def _entry(key: Key, known: Known) -> str:
    values = {
        "reason": known.reason,
        "kind": _one_or_many(known.kinds),
        "symptom": _one_or_many(known.symptoms),
        "device": known.device,
        "case": loosen(known.case, defaults=False),
    }
    header = ".".join(tomlkit.string(name).as_string() for name in key)
    given = {name: _inline(value) for name, value in values.items() if value is not None}
    return f"[failures.{header}]\n{tomlkit.dumps(given)}"


def _one_or_many(names: tuple[str, ...]) -> object:
    return list(names) if names[1:] else next(iter(names), None)


def _inline(value: object) -> Any:
    """A case stays on one line."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(item) for name, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value
