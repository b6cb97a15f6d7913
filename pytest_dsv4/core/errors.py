"""The ways in which a check ends early, and the wording of a wrong name."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pytest_dsv4.core.pictures import Picture

Kind = Literal["wrong", "unstable", "stray-write", "hang", "crash", "exception"]


class BadInput(Exception):
    """An option, a declaration or a file is wrong. The message is all that the user sees."""


class NoSuchModule(BadInput):
    """What was given as a module of targets does not exist."""


class AdapterError(Exception):
    """The glue cannot reach the code under test, so there is no verdict on that code."""


class NotRun(Exception):
    """The check cannot be made here. The message says why."""


class Violation(Exception):
    """The target broke its contract. The message says what was seen.

    `symptom` is a word for the check that failed. Known failures store it, so it never changes.
    """

    def __init__(self, kind: Kind, seen: str, symptom: str = "unnamed") -> None:
        super().__init__(seen)
        self.kind: Kind = kind
        self.symptom = symptom
        self.stage: str | None = None
        """Who is to blame, where that is not the whole target."""
        self.pictures: tuple[Picture, ...] = ()
        self.failure_rate: float | None = None
        """The share of the calls that failed, where a case makes many alike."""


def unknown(what: str, given: object, valid: Iterable[object]) -> str:
    """The message for a name that is not one of `valid`."""
    names = [str(name) for name in valid]
    close = difflib.get_close_matches(str(given), names, n=1, cutoff=0.7)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {given!r}{hint}; valid: {', '.join(names)}"


def summarise(problem: BaseException) -> str:
    """An exception's type and text, and the place that raised it."""
    text = f"{type(problem).__name__}: {str(problem).strip()[:1500]}"
    frames = [f for f in traceback.extract_tb(problem.__traceback__) if f.filename[:1] != "<"]
    if not frames or isinstance(problem, SyntaxError):
        return text
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})"
