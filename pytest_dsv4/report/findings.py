"""Groups violations and errors by their likely cause, and puts first what matters most."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from pytest_dsv4.report.results import Result

_SERVES = ("default", None, "fallback", "other-model")
_LEVELS = ("required", "claimed", "hardened")
_FEW = 4
_STANDINGS = ("new", "error", "stale", "expected", "known")


@dataclass(frozen=True)
class Finding:
    results: list[Result]
    """The first is the one to read."""

    @property
    def lead(self) -> Result:
        return self.results[0]

    @property
    def standing(self) -> str:
        return _standing(self.lead)

    @property
    def is_news(self) -> bool:
        return self.standing not in ("expected", "known")

    @property
    def labels(self) -> str:
        level = None if self.standing == "error" else self.lead.level
        return ", ".join(filter(None, (self.lead.serves, level)))

    @property
    def place(self) -> str:
        clauses, targets = {r.clause for r in self.results}, {r.target for r in self.results}
        clause = self.lead.clause + _and_more(len(clauses) - 1, "clause")
        target = self.lead.target + _and_more(len(targets) - 1, "target")
        return f"{clause} on {target}" + f" in {self.lead.run}" * bool(self.lead.run)

    @property
    def seen(self) -> str:
        lead = self.lead
        if self.standing == "known":
            return str(_known_cause(lead)) + ", not launched" * (not lead.cases)
        if self.standing == "stale":
            return f"its entry no longer holds: {lead.reason}"
        if lead.is_control and lead.outcome == "pass":
            return "the control survived"
        kind = "" if lead.kind in (None, "wrong") else f"{lead.kind}: "
        return kind + lead.detail.strip().partition("\n")[0]

    def others(self) -> list[tuple[str, str]]:
        """Each target with more to show, and those of its clauses."""
        clauses = defaultdict(list)
        for result in self.results[1:]:
            clauses[result.target].append(result.clause)
        return [(target, ", ".join(own)) for target, own in clauses.items()]


def findings_in(results: Sequence[Result]) -> list[Finding]:
    """Two results are one finding if a chain of shared signs joins them."""
    notable = [r for r in results if r.fails_run or r.expected or r.outcome == "known"]
    leaders, broken = list(range(len(notable))), _broken_outright(results)

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            number = leaders[number]
        return number

    first_with: dict[Hashable, int] = {}
    for number, result in enumerate(notable):
        for sign in _signs(result, broken):
            other = first_with.setdefault((result.run, _standing(result), sign), number)
            leaders[leader_of(number)] = leader_of(other)
    groups = defaultdict(list)
    for number, result in enumerate(notable):
        groups[leader_of(number)].append(result)
    findings = (Finding(sorted(group, key=_plainest)) for group in groups.values())
    return sorted(findings, key=lambda finding: _urgency(finding.lead))


def headline(findings: Sequence[Finding], results: Sequence[Result]) -> str:
    if not findings:
        return "No findings." if any(r.checked for r in results) else "Nothing was checked."
    known = [finding.lead for finding in findings if finding.standing == "known"]
    new, errors, stale = (sum(f.standing == word for f in findings) for word in _STANDINGS[:3])
    parts = [f"{_counted(new, 'new finding')}."] * bool(new)
    parts += [f"{_counted(errors, 'error')} left checks without a verdict."] * bool(errors)
    parts += [f"{_counted(stale, 'known failure')} to remove."] * bool(stale)
    parts = parts or ["Nothing is new."]
    if known:
        releases = ", ".join(dict.fromkeys(filter(None, (result.known_in for result in known))))
        where = f" in {releases}" if all(result.known_in for result in known) else ""
        parts.append(f"{_counted(len(known), 'finding')} already known{where}.")
    if any(result.fails_run for result in known):
        parts.append("--dsv4-known=shipped excuses those.")
    return " ".join(parts)


def _standing(result: Result) -> str:
    if result.outcome == "error":
        return "error"
    if result.stale and result.outcome != "violation":
        return "stale"
    return "expected" if result.expected else "known" if _known_cause(result) else "new"


def _known_cause(result: Result) -> str | None:
    return result.reason if result.outcome == "known" else result.known_cause


def _broken_outright(results: Sequence[Result]) -> set[tuple[str, str]]:
    """By run, the targets that fail many clauses, and more than they pass."""
    failed, passed = (
        Counter((r.run, r.target) for r in results if r.outcome == outcome and not r.known_cause)
        for outcome in ("violation", "pass")
    )
    return {target for target, count in failed.items() if count > max(_FEW, passed[target])}


def _signs(result: Result, broken: Collection[tuple[str, str]]) -> Iterator[Hashable]:
    """What another result of the same cause may have in common with this one."""
    family, culprit = result.target.partition("/")[0], result.blamed or result.target
    raised_at = re.search(r"\(at (\S+:\d+)\)", result.detail)
    if result.outcome == "error":  # a missing import is named last, whoever needed it
        missing = re.findall(r"(?:No module named|cannot import name) '[\w.]+'", result.detail)
        yield (missing or result.detail.splitlines() or [""])[-1]
    elif cause := _known_cause(result):
        yield family, result.contract, cause
    elif result.outcome == "violation" and not result.is_control:
        yield culprit, result.kind, result.symptom, raised_at and raised_at[1]
        yield family, result.clause, result.detail
        if raised_at:
            yield result.symptom, raised_at[1]
        if (result.run, result.target) in broken:  # then its symptom tells little
            yield culprit


def _urgency(result: Result) -> tuple[int, ...]:
    standing = _STANDINGS.index(_standing(result))
    return standing, _SERVES.index(result.serves), _LEVELS.index(result.level)


def _plainest(result: Result) -> tuple[int, ...]:
    return *_urgency(result), len(result.case_text)


def _and_more(count: int, noun: str) -> str:
    return f" (and {_counted(count, f'more {noun}')})" * bool(count)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
