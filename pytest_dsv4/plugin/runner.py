"""Runs one check, and records what it came to."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
import zlib
from typing import Any, cast

from pytest_dsv4.core.clauses import Clause, Scope, clauses_of
from pytest_dsv4.core.contracts import find_contract
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.search import Budget, Finding, Search
from pytest_dsv4.harness.worker import Executor
from pytest_dsv4.plugin.plan import Check, Plan
from pytest_dsv4.plugin.progress import Progress
from pytest_dsv4.report.results import Result

_SHOWN_ELSEWHERE = ("name", "version", "path", "simulated", "unavailable")


class Runner:
    def __init__(self, plan: Plan, executor: Executor, progress: Progress) -> None:
        self.executor = executor
        self._plan = plan
        self._progress = progress

    def run(self, check: Check) -> Result:
        clause = clauses_of(check.target.contract)[check.clause]
        started = time.monotonic()
        finding = self._search(check, clause)
        return self._result(check, clause, finding, time.monotonic() - started)

    def _search(self, check: Check, clause: Clause) -> Finding:
        settings, saved = self._plan.settings, self._plan.saved
        # A saved case runs whichever profile found it.
        profile = "soak" if saved else settings.profile.name
        scope = Scope(check.target, self._plan.hardware.device, profile)
        reason = clause.obstacle(scope)
        if saved and not reason:
            reason = find_contract(clause.contract).refusal(saved.case, check.target)
        if reason:
            return Finding(Verdict("not-run", detail=reason))
        judge = functools.partial(self.executor.judge, check.target, clause.id)
        search = Search(judge, self.executor.reset, self._budget(check, clause, scope))
        self._progress.follow(f"{clause.id}[{check.target.name}]", search.finding.state)
        if saved:
            return search.replay(saved.case)
        return search.run(clause.cases(scope), clause.pinned(scope) if settings.pinned else ())

    def _budget(self, check: Check, clause: Clause, scope: Scope) -> Budget:
        settings, fault = self._plan.settings, check.target.fault
        timeout = settings.timeout_on(scope.device)
        # A caught control needs no small case, except to prove that hangs and crashes get one.
        idle = check.as_control and fault and not {"hang", "crash"} >= set(fault.kinds)
        return Budget(
            cases=max(2, math.ceil(settings.profile.cases[scope.device] * clause.weight)),
            timeout=min(timeout, fault.timeout) if fault and fault.timeout else timeout,
            shrink_seconds=0 if idle else settings.shrink_seconds,
            seed=settings.seed << 32 | zlib.crc32(clause.id.encode()),
            confirm=not idle,
        )

    def _result(self, check: Check, clause: Clause, finding: Finding, seconds: float) -> Result:
        target, verdict, case = check.target, finding.verdict, finding.case
        declared = target.declared().items()
        fault = target.fault if check.as_control else None
        return Result(
            target=target.name,
            clause=clause.id,
            level=clause.level,
            rule=clause.rule,
            outcome=verdict.outcome,
            device=self._plan.hardware.device,
            hardware=self._plan.hardware.name,
            kind=verdict.kind,
            cases=finding.cases,
            detail=verdict.detail,
            blamed=verdict.stage,
            output=verdict.output if verdict.outcome != "not-run" else "",
            version=target.keywords.version,
            path=target.keywords.path or target.attribute,
            simulated=sorted(finding.simulated),
            declared={name: value for name, value in declared if name not in _SHOWN_ELSEWHERE},
            expected_kinds=list(fault.kinds) if fault else [],
            expected_blame=fault.stage if fault else None,
            case=dataclasses.asdict(cast(Any, case)) if case else None,
            case_text=case.describe() if case else "",
            case_origin=finding.origin,
            repeats=finding.repeats,
            seconds=round(seconds, 2),
        )
