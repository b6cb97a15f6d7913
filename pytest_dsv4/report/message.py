"""The text of one failure."""

from __future__ import annotations

import textwrap

from pytest_dsv4.report.findings import Finding
from pytest_dsv4.report.results import Result

_CASE_LABELS = {
    "shrunk": "smallest case",
    "partly shrunk": "smallest case found in the time allowed",
    "generated": "first failing case",
    "pinned": "pinned case",
    "saved": "saved case",
    "known": "the entry's case",
    "last": "the case that failed last (--cache-clear forgets it)",
}
_SERVES = {
    "default": "This code runs by default, on some platform.",
    "fallback": "This code is a fallback, which only a setting turns on.",
    "other-model": "This code serves another model, or another kind of device.",
}


def failure_message(result: Result) -> str:
    title, body = _title_and_body(result)
    body += [f"simulated: {what}" for what in result.simulated]
    if result.output and result.kind not in ("wrong", "unstable", "stray-write"):
        body.append(_block("worker output", "\n" + result.output))
    return printable("\n".join((title, textwrap.indent("\n".join(body), "  ")))) + repeating(result)


def finding_message(finding: Finding) -> str:
    others = (f"\n  also on {one_line(f'{target}: {ids}')}" for target, ids in finding.others())
    return failure_message(finding.lead) + "".join(others)


def repeating(result: Result) -> str:
    """The lines that say how to see the failure again, once its files are written."""
    lines = {"again": result.again, "stand-alone script": result.script_file}
    return "".join(f"\n  {label}: {one_line(text)}" for label, text in lines.items() if text)


def _title_and_body(result: Result) -> tuple[str, list[str]]:
    where = ", ".join(filter(None, (result.version, result.hardware)))
    if result.outcome == "error":
        title = f"{result.clause} could not be checked on {result.target} ({where})"
        return title, [f"error in the adapter or the harness: {result.detail}"]
    if result.stale and result.outcome != "violation":
        state = "now passes" if result.outcome == "pass" else f"cannot run: it {result.detail}"
        title = f"the known failure of {result.clause} on {result.target} {state} ({where})"
        return title, [f"listed as: {result.reason}", "Remove it, or run --dsv4-write-known=FILE."]
    if result.outcome == "pass":
        title = f"the control {result.target} survived {result.clause} ({where})"
        return title, [
            f"{result.cases} cases passed; expected: {' or '.join(result.expected_kinds)}"
        ]
    culprit = f"{result.blamed}, in {result.target}" if result.blamed else result.target
    title = f"{result.clause} [{result.level}] violated by {culprit} ({where})"
    seen = result.detail if result.kind == "wrong" else f"{result.kind}: {result.detail}"
    label = _CASE_LABELS.get(result.case_origin, "case")
    symptom = f"symptom: {result.symptom}" if result.symptom not in (None, result.kind) else ""
    lines = (result.rule, _block(label, result.case_text), seen, symptom, *_remarks(result))
    return title, list(filter(None, lines))


def _remarks(result: Result) -> list[str]:
    remarks = [_SERVES[result.serves]] if result.serves else []
    if not result.repeats:
        remarks.append("It did not repeat in a fresh worker: a race, or state from earlier cases.")
    if result.is_control:
        blame = f", blaming {result.expected_blame}" if result.expected_blame else ""
        remarks.append(f"This control should fail as: {' or '.join(result.expected_kinds)}{blame}")
    if result.outcome == "known":
        remarks.append(f"known: {result.reason}")
    elif result.known_cause:
        remarks.append(f"known in {result.known_in}: {result.known_cause}")
    elif result.reason:
        listed = f"which shows as {' or '.join(result.entry_symptoms) or 'something else'}"
        why = "whose own case passes now" if result.stale else listed
        remarks.append(f"This is not the known failure, {why}: {result.reason}")
    return remarks


def _block(label: str, text: str) -> str:
    first, *rest = text.split("\n")
    return "\n".join((f"{label}: {first}".rstrip(), *(f"  {line}" for line in rest)))


def printable(text: str) -> str:
    """Escape what a terminal would act on: the text may come from a target."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
