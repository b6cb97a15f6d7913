"""Reading and writing the files that users keep. Reading never runs code, and has a size limit."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.validation import require

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

parse_toml = tomllib.loads


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Says where the bad input lies."""
    try:
        yield
    except BadInput as problem:
        raise BadInput(f"{what}: {problem}") from None


def read_text(path: Path, limit: int) -> str:
    """In UTF-8, UTF-16 or a Windows code page, with or without a byte-order mark."""
    try:
        require(path.is_file() or not path.exists(), "it is not a regular file")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as problem:
        raise BadInput(str(problem.strerror)) from None
    require(len(data) <= limit, f"it is larger than the limit of {limit} bytes")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as problem:
        if encoding != "utf-8" or data.startswith(codecs.BOM_UTF8):
            raise BadInput(f"it is not text, or is cut short: {problem}") from None
        return data.decode("cp1252", errors="replace")


def read_json(path: Path, limit: int) -> object:
    try:
        return json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as problem:
        raise BadInput(f"it is not JSON, or is cut short: {problem}") from None


def check_format(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise BadInput("format must be a whole number from 1")
    require(
        version <= newest,
        f"it has format {version}, and this release reads up to {newest}; upgrade pytest-dsv4",
    )


def write_text(path: Path, text: str) -> Path:
    """Whole or not at all, so that a failure leaves the last good file."""
    real = path.resolve()  # through a link, not over it
    real.parent.mkdir(parents=True, exist_ok=True)
    partial = real.with_name(f".{real.name}.{os.getpid()}")
    try:
        partial.write_bytes(text.encode("utf-8", errors="backslashreplace"))
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)
    return path


def write_json(path: Path, document: object, indent: int | None = 1) -> Path:
    return write_text(path, json.dumps(document, indent=indent) + "\n")
