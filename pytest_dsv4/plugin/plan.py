"""Decides, once for the whole run, which clauses run on which targets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pytest

from pytest_dsv4.core.clauses import clauses_of, dump_clauses_of, find_clause
from pytest_dsv4.core.contracts import contract_names, find_contract
from pytest_dsv4.core.dumps import Dump
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import require
from pytest_dsv4.harness.process.messages import Hardware
from pytest_dsv4.harness.process.worker import Executor
from pytest_dsv4.plugin import sources
from pytest_dsv4.plugin.choosing import choose, in_the_ini_file
from pytest_dsv4.plugin.digests import digests_of
from pytest_dsv4.plugin.ids import Selector
from pytest_dsv4.plugin.settings import Settings, short
from pytest_dsv4.plugin.sources import Finder, Request
from pytest_dsv4.report.cases import SavedCase
from pytest_dsv4.report.shipped import Shipped, shipped_for
from pytest_dsv4.report.storage import naming

_OPEN_TENSORS = "pytest_dsv4.contracts.dumps:identify"


@dataclass(frozen=True)
class Check:
    """One test: a clause on a target."""

    clause: str
    target: Target
    as_control: bool


@dataclass(frozen=True)
class Plan:
    settings: Settings
    hardware: Hardware
    why: str
    """What chose the targets."""
    chosen: tuple[str, ...]
    must_check: dict[str, list[str]]
    """For each thing that the user asked for by name, the names of its targets."""
    checks: tuple[Check, ...]
    clause_sources: tuple[str, ...]
    """Where the user's own clauses are."""
    problems: tuple[str, ...]
    """What fails the run, whatever its tests come to."""
    shipped: Shipped
    code: dict[str, str]
    """A digest for each source of targets, if there is a report to hold them."""
    dump: Dump | None


def make_plan(
    config: pytest.Config, settings: Settings, selectors: Sequence[Selector], executor: Executor
) -> Plan:
    saved, by_option = settings.saved, config.getoption("dsv4_target") or ()
    for selector in selectors:
        find_contract(selector.contract)
    choice = choose(config, settings, [saved.target] if saved else [s.target for s in selectors])

    hardware = executor.hardware()
    finder = Finder(executor)
    found = {request.text: finder.find(request) for request in choice.requests}
    targets = _distinct([target for group in found.values() for target in group])
    require(targets, f"{', '.join(found)} declares clauses but no target; add a --dsv4-target")

    dump = None
    if settings.tensors:
        path, contracts = short(settings.tensors, config), {t.contract for t in targets}
        contract, dump = executor.compute(_OPEN_TENSORS, path, contracts)
        fitting = [t for t in targets if t.contract == contract]
        checks = [Check(c, t, as_control=False) for t in fitting for c in dump_clauses_of(contract)]
        checks = _expected(_selected(checks, selectors), settings)
    elif saved:
        with naming(f"case file {settings.replay}"):
            find_clause(saved.clause)
        checks = _replays(saved, targets, strict=not by_option)
    else:
        # Asked for singly, a control is an ordinary target, whose failure is shown.
        single = [r for r in choice.requests if r.text in by_option and r.names_one_target]
        shown = {t.name for r in single for t in found[r.text] if not settings.controls}
        checks = _expected(_selected(list(_checks(targets, shown)), selectors), settings)
    problems = [
        *_clauses_without_a_control(targets if settings.controls and not saved else None),
        *_entries_that_name_nothing(config, settings, finder),
    ]
    names = {text: [target.name for target in group] for text, group in found.items() if group}
    is_narrowed = saved or dump or selectors or settings.expected
    must_check = names if choice.by_name and not is_narrowed else {}
    return Plan(
        settings,
        hardware,
        choice.why,
        tuple(found),
        must_check,
        tuple(checks),
        tuple(finder.clause_sources),
        tuple(problems),
        shipped_for(targets),
        digests_of(targets, finder, config) if settings.report else {},
        dump,
    )


def _distinct(targets: Sequence[Target]) -> list[Target]:
    by_name: dict[tuple[str, str], Target] = {}
    for target in targets:
        first = by_name.setdefault((target.contract, target.name), target)
        # A factory's targets share their code's name, so only their places tell them apart.
        by_place = first.source == target.source or "<locals>" in first.code
        elsewhere = (first.source, first.attribute) != (target.source, target.attribute)
        if first.code != target.code or (by_place and elsewhere):
            raise BadInput(
                f"two {target.contract} targets are named {target.name!r}: {first.attribute} in "
                f"{first.source} and {target.attribute} in {target.source}; give one a name="
            )
    return list(by_name.values())


def _checks(targets: Sequence[Target], shown: set[str]) -> Iterator[Check]:
    for target in targets:
        for clause in target.keywords.hardened:
            with naming(f"target {target.name}, in hardened"):
                contract = find_clause(clause).contract
                require(contract == target.contract, f"{clause} is no clause of {target.contract}")
        if target.fault and target.name not in shown:
            with naming(f"the control {target.name}"):
                yield Check(find_clause(target.fault.clause).id, target, as_control=True)
        else:
            for clause in clauses_of(target.contract):
                yield Check(clause, target, as_control=False)


def _selected(checks: list[Check], selectors: Sequence[Selector]) -> list[Check]:
    chosen = set()
    for selector in selectors:
        if selector.clause:
            find_clause(selector.clause)
        if selector.target:
            _find_named([check.target for check in checks], selector.target)
        matching = [check for check in checks if selector.matches(check.clause, check.target.name)]
        require(matching, f"no chosen target has the test {selector.clause or selector.contract}")
        chosen.update(matching)
    return [check for check in checks if check in chosen or not selectors]


def _expected(checks: list[Check], settings: Settings) -> list[Check]:
    """Only the clauses that are expected to fail: a reverted fix may well break others too."""
    if not settings.expected:
        return checks
    checks = [check for check in checks if not check.as_control]  # those always fail
    for expectation in settings.expected:
        if not any(expectation.covers(check.clause) for check in checks):
            with naming("--dsv4-expect-violation"):
                if not set("*?[") & set(expectation.clause):
                    find_clause(expectation.clause)
                raise BadInput(f"no clause of the chosen targets matches {expectation.clause!r}")
    return [c for c in checks if any(each.covers(c.clause) for each in settings.expected)]


def _clauses_without_a_control(targets: Sequence[Target] | None) -> Iterator[str]:
    named = {target.fault.clause for target in targets or () if target.fault}
    for contract in contract_names() if targets else ():
        for clause in clauses_of(contract):
            if clause not in named:
                yield f"no control can fail {clause}; declare one with @dsv4.control({clause!r})"


def _entries_that_name_nothing(
    config: pytest.Config, settings: Settings, finder: Finder
) -> Iterator[str]:
    """A target that exists, but was not chosen for this run, is not nothing."""
    for target, clause in settings.known:
        if finder.unknown(target, clause):
            others = [Request(target, config.rootpath)] if sources.is_builtin(target) else []
            for request in others or in_the_ini_file(config):
                with contextlib.suppress(BadInput):
                    finder.find(request)
        if why := finder.unknown(target, clause):
            yield f"the known failure of {clause} on {target} names nothing: {why}"


def _replays(saved: SavedCase, targets: Sequence[Target], strict: bool) -> list[Check]:
    """On the case's own target; or on others, if `--dsv4-target` names only others."""
    fitting = [target for target in targets if target.contract == saved.clause.partition(".")[0]]
    if strict or not fitting or any(target.name == saved.target for target in fitting):
        fitting = _find_named(fitting, saved.target)
    else:
        fitting = [target for target in fitting if not target.fault] or fitting
    return [Check(saved.clause, target, as_control=False) for target in fitting]


def _find_named(targets: list[Target], name: str) -> list[Target]:
    try:
        return sources.named(targets, name)
    except BadInput as problem:
        raise BadInput(f"{problem}. --dsv4-target adds the targets of a file or module") from None
