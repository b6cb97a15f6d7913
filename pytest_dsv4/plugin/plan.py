"""Decides, once for the whole run, which clauses run on which targets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pytest

from pytest_dsv4.core.clauses import clauses_of
from pytest_dsv4.core.contracts import find_contract
from pytest_dsv4.core.errors import BadInput, unknown
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness.messages import Hardware
from pytest_dsv4.harness.worker import Executor
from pytest_dsv4.plugin import sources
from pytest_dsv4.plugin.ids import Selector
from pytest_dsv4.plugin.options import Settings, ini_folder
from pytest_dsv4.plugin.sources import Finder, Request
from pytest_dsv4.report.files import SavedCase, read_case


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
    must_check: dict[str, frozenset[str]]
    """For each thing that the user asked for by name, the names of its targets."""
    checks: tuple[Check, ...]
    saved: SavedCase | None


def make_plan(
    config: pytest.Config, settings: Settings, selectors: Sequence[Selector], executor: Executor
) -> Plan:
    saved = read_case(settings.replay) if settings.replay else None
    for selector in selectors:
        clauses = clauses_of(find_contract(selector.contract).name)
        if selector.clause and selector.clause not in clauses:
            raise BadInput(unknown("clause", selector.clause, clauses))
    wanted = [saved.target] if saved else [selector.target for selector in selectors]
    requests, why, by_name = _choose(config, settings, wanted)

    hardware = executor.hardware()
    if settings.device == "cuda" and hardware.device != "cuda":
        torch = hardware.versions["torch"]
        raise BadInput(f"the device is set to cuda, but torch {torch} sees no GPU")
    finder = Finder(executor)
    found = {request.text: finder.find(request) for request in requests}
    targets = _distinct([target for group in found.values() for target in group])

    if saved:
        checks = _replays(saved, targets, strict=not config.getoption("dsv4_target"))
    else:
        # Asked for with --dsv4-target, a control is an ordinary target, whose failure is shown.
        controls = settings.controls or not config.getoption("dsv4_target")
        checks = _selected(list(_checks(targets, controls)), selectors)
    names = {text: frozenset(target.name for target in group) for text, group in found.items()}
    must_check = names if by_name and not saved and not selectors else {}
    return Plan(settings, hardware, why, tuple(found), must_check, tuple(checks), saved)


def _choose(
    config: pytest.Config, settings: Settings, wanted: Sequence[str | None]
) -> tuple[list[Request], str, bool]:
    """The requests, the reason for them, and whether the user named them."""
    here = config.invocation_params.dir
    option = [Request(text, here) for text in config.getoption("dsv4_target") or ()]
    builtin = [Request(name, here) for name in wanted if name and sources.is_builtin(name)]
    if settings.controls:
        ours = [Request("controls", here), Request("variants", here)]
        return (
            [*option, *ours],
            "--dsv4-target and --dsv4-controls" if option else "--dsv4-controls",
            False,
        )
    if option:
        return option, "--dsv4-target", True
    if wanted and len(builtin) == len(wanted):
        return (
            builtin,
            "named by the case file" if settings.replay else "named by the test ids",
            True,
        )
    if listed := config.getini("dsv4_targets"):
        texts = [part for text in listed for part in text.split(",") if part]
        requests = [Request(text, ini_folder(config)) for text in texts]
        return [*requests, *builtin], "the ini key dsv4_targets", True
    if installed := list(filter(sources.is_installed, sources.engines())):
        return [*(Request(name, here) for name in installed), *builtin], "installed", False
    why = f"none of {', '.join(sources.engines())} is installed"
    return [Request("reference", here), *builtin], why, False


def _distinct(targets: Sequence[Target]) -> list[Target]:
    by_name: dict[tuple[str, str], Target] = {}
    for target in targets:
        first = by_name.setdefault((target.contract, target.name), target)
        if first.code != target.code:
            raise BadInput(
                f"two {target.contract} targets are named {target.name!r}: {first.attribute} in "
                f"{first.source} and {target.attribute} in {target.source}; give one a name="
            )
    return list(by_name.values())


def _checks(targets: Sequence[Target], controls: bool) -> Iterator[Check]:
    for target in targets:
        if controls and target.fault:
            yield Check(target.fault.clause, target, as_control=True)
        else:
            for clause in clauses_of(target.contract):
                yield Check(clause, target, as_control=False)


def _selected(checks: list[Check], selectors: Sequence[Selector]) -> list[Check]:
    def matching(selector: Selector) -> list[Check]:
        return [check for check in checks if selector.matches(check.clause, check.target.name)]

    chosen = set()
    for selector in selectors:
        if selector.target:
            _find_named([check.target for check in checks], selector.target)
        if not matching(selector):
            raise BadInput(f"no chosen target has the test {selector.clause or selector.contract}")
        chosen.update(matching(selector))
    return [check for check in checks if check in chosen or not selectors]


def _replays(saved: SavedCase, targets: Sequence[Target], strict: bool) -> list[Check]:
    """On the case's own target; or on others, if `--dsv4-target` names only others."""
    fitting = [target for target in targets if target.contract == saved.clause.partition(".")[0]]
    if strict or not fitting or any(target.name == saved.target for target in fitting):
        fitting = _find_named(fitting, saved.target)
    return [Check(saved.clause, target, as_control=False) for target in fitting]


def _find_named(targets: list[Target], name: str) -> list[Target]:
    try:
        return sources.named(targets, name)
    except BadInput as problem:
        raise BadInput(f"{problem}. --dsv4-target adds the targets of a file or module") from None
