"""The text of one failure."""

from __future__ import annotations

import textwrap

from pytest_dsv4.report.results import Result

_CASE_LABELS = {
    "shrunk": "smallest case",
    "partly shrunk": "smallest case found in the time allowed",
    "generated": "first failing case",
    "pinned": "pinned case",
    "saved": "saved case",
}


def failure_message(result: Result) -> str:
    where = ", ".join(filter(None, (result.version, result.hardware)))
    if result.outcome == "error":
        title = f"{result.clause} could not be checked on {result.target} ({where})"
        body = [f"error in the adapter or the harness: {result.detail}"]
    elif result.outcome == "pass":
        title = f"the control {result.target} survived {result.clause} ({where})"
        body = [f"{result.cases} cases passed; expected: {' or '.join(result.expected_kinds)}"]
    else:
        culprit = f"{result.blamed}, in {result.target}" if result.blamed else result.target
        title = f"{result.clause} [{result.level}] violated by {culprit} ({where})"
        seen = result.detail if result.kind == "wrong" else f"{result.kind}: {result.detail}"
        body = [result.rule, _block(_CASE_LABELS[result.case_origin], result.case_text), seen]
        if not result.repeats:
            body.append("It did not repeat in a fresh worker: a race, or state from earlier cases.")
        if result.is_control:
            blame = f", blaming {result.expected_blame}" if result.expected_blame else ""
            body.append(f"This control should fail as: {' or '.join(result.expected_kinds)}{blame}")
    body += [f"simulated: {what}" for what in result.simulated]
    if result.output and result.kind not in ("wrong", "unstable", "stray-write"):
        body.append(_block("worker output", "\n" + result.output))
    return printable("\n".join((title, textwrap.indent("\n".join(body), "  "))))


def _block(label: str, text: str) -> str:
    first, *rest = text.split("\n")
    return "\n".join((f"{label}: {first}".rstrip(), *(f"  {line}" for line in rest)))


def printable(text: str) -> str:
    """Escape what a terminal would act on: the text may come from a target."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
