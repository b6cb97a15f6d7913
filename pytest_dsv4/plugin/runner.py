"""Runs one check, and records what it came to."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable

from hypothesis.errors import Unsatisfiable

from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.conditions import conditions_of
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.dumps import Dump
from pytest_dsv4.core.errors import BadInput, NotRun, summarise
from pytest_dsv4.core.narrowing import opened_to, scope_for
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import loosen
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.process.messages import Hardware
from pytest_dsv4.harness.process.worker import Executor
from pytest_dsv4.harness.search.generating import seed_for
from pytest_dsv4.harness.search.search import Budget, Finding, Hang, Search
from pytest_dsv4.plugin.plan import Check, Plan
from pytest_dsv4.plugin.progress import Progress
from pytest_dsv4.report.known import Known
from pytest_dsv4.report.results import Result

_SHOWN_ELSEWHERE = ("name", "version", "path", "simulated", "unavailable", "serves")
_FINGERPRINT = "pytest_dsv4.contracts.fingerprints:fingerprint"
_KNOWN_TRIES = 20  # the fault may be a race, and a pass fails the run

_Excuses = Callable[[Verdict], bool]


def _nothing(violation: Verdict) -> bool:
    return False


def blank_result(check: Check, hardware: Hardware) -> Result:
    """All that is known of a check before it runs."""
    target, clause = check.target, find_clause(check.clause)
    fault, declared = target.fault if check.as_control else None, target.declared().items()
    return Result(
        target=target.name,
        clause=clause.id,
        level=clause.level_on(target),
        rule=clause.rule,
        outcome="not-run",
        device=hardware.device,
        hardware=hardware.name,
        version=target.keywords.version,
        path=target.keywords.path or target.attribute,
        serves=target.keywords.serves,
        declared=loosen({name: value for name, value in declared if name not in _SHOWN_ELSEWHERE}),
        expected_kinds=list(fault.kinds) if fault else [],
        expected_blame=fault.stage if fault else None,
    )


class Runner:
    def __init__(self, plan: Plan, executor: Executor, progress: Progress) -> None:
        self.executor = executor
        self.settings = plan.settings
        self._hardware = plan.hardware
        self._progress = progress
        self._shipped, self._dump = plan.shipped.entries, plan.dump
        self._known = self._shipped if plan.settings.known_shipped else plan.settings.known
        self._hangs: dict[Target, Hang] = {}

    def run(self, check: Check, more_seconds: float | None = None) -> Result:
        """With `more_seconds`, the check has passed its profile's cases, and goes on from there."""
        started, result = time.monotonic(), blank_result(check, self._hardware)
        clause, saved = find_clause(check.clause), self.settings.saved
        known = None if check.as_control else self._known.get((result.target, clause.id))
        try:
            scope = self._scope(check)
        except NotRun as reason:
            self._record(result, Finding(Verdict("not-run", detail=str(reason))))
            return result
        if saved:
            finding = self._replay(check, scope, saved.case)
        elif self._dump:
            finding = self._start(check, self._budget(check, scope)).cut_down(self._dump)
        elif known:
            finding = self._against(known, check, scope, result)
        else:
            finding = self._search(check, scope, more_seconds=more_seconds)
        self._record(result, finding)
        shipped = self._shipped.get((result.target, clause.id))
        if shipped and shipped.excuses(finding.verdict):
            result.known_in, result.known_cause = shipped.shipped_for, shipped.reason
        # An entry to be written, or a hang that is expected, needs its own proof.
        in_full = self.settings.write_known or self.settings.expected or saved
        if result.kind == "hang" and result.fails_run and finding.repeats and not in_full:
            self._hangs.setdefault(check.target, Hang(clause.id, finding.slowest_pass))
        if self.settings.write_known and result.outcome == "violation" and not result.is_control:
            result.other_symptoms = self._other_symptoms(check, scope, finding.verdict)
        result.seconds = round(time.monotonic() - started, 2)
        return result

    def _scope(self, check: Check) -> Scope:
        """A saved case runs whatever found it, and a control needs every shape."""
        settings = self.settings
        profile = "soak" if settings.saved else settings.profile.name
        model = None if settings.saved or self._dump or check.as_control else settings.model
        whole = Scope(check.target, self._hardware.device, profile)
        return scope_for(find_clause(check.clause), whole, model)

    def _against(self, known: Known, check: Check, scope: Scope, result: Result) -> Finding:
        """What the check comes to, given its entry. Notes in `result` how that entry stands."""
        result.reason, result.entry_symptoms = known.reason, list(known.symptoms)
        hangs = "hang" in known.kinds
        if hangs and not self.settings.known_hangs:
            why = "not launched; --dsv4-known-hangs would launch it"
            return Finding(
                Verdict("known", "hang", why, symptom="hang"), known.case, origin="known"
            )
        pinned = self._replay(check, scope, known.case, _KNOWN_TRIES)
        pinned.origin = "known"
        if entry := known.with_symptom_of(pinned.verdict):
            result.entry_symptoms = list(entry.symptoms)
            # Another violation is not excused, but each hang would cost its deadline.
            other = pinned if hangs else self._search(check, scope, entry.excuses)
            if other is not pinned and other.verdict.outcome in ("violation", "error"):
                return other
            pinned.seconds += other.seconds * (other is not pinned)
            return _excused(pinned, pinned.case, pinned.verdict)
        if pinned.verdict.outcome in ("violation", "error"):
            return pinned
        if known.is_at_home(scope.device) and not known.shipped_for:
            ran = pinned.verdict.outcome != "not-run"
            result.stale = ran or bool(_refusal_to_replay(check.target, known.case))
            return self._search(check, scope) if ran else pinned
        elsewhere = self._search(check, scope, known.excuses)
        if elsewhere.excused and elsewhere.verdict.outcome == "pass":
            elsewhere.origin = "generated"
            return _excused(elsewhere, *elsewhere.excused[0])
        return elsewhere

    def _other_symptoms(self, check: Check, scope: Scope, found: Verdict) -> list[str]:
        """One fault may show in several ways, and its entry must list them all."""
        if found.symptom == found.kind:
            return []
        met = self._search(check, scope, lambda verdict: verdict.kind != "hang", quick=True).excused
        symptoms = {str(verdict.symptom) for _, verdict in met if verdict.kind == found.kind}
        return sorted(symptoms - {found.symptom})

    def _replay(self, check: Check, scope: Scope, case: Case, tries: int | None = None) -> Finding:
        if reason := _refusal_to_replay(check.target, case):
            return Finding(Verdict("not-run", detail=reason))
        budget = dataclasses.replace(self._budget(check, scope), earlier_hang=None)
        return self._start(check, budget).replay(case, tries)

    def _search(
        self,
        check: Check,
        scope: Scope,
        excuses: _Excuses = _nothing,
        quick: bool = False,
        more_seconds: float | None = None,
    ) -> Finding:
        clause, budget = find_clause(check.clause), self._budget(check, scope, excuses, quick)
        if more_seconds:
            budget = dataclasses.replace(budget, skip=budget.cases, seconds=more_seconds)
        search = self._start(check, budget)
        last = None if more_seconds else self._last_failure(check, scope)
        pinned = clause.pinned if self.settings.pinned and not more_seconds else lambda scope: ()
        if not clause.source:
            return search.run(clause.cases(scope), pinned(scope), last)
        try:
            fits = functools.partial(_fits, scope.target)
            return search.run(clause.cases(scope).filter(fits), filter(fits, pinned(scope)), last)
        except NotRun as reason:
            return Finding(Verdict("not-run", detail=str(reason)))
        except Unsatisfiable:
            return Finding(Verdict("not-run", detail="no case is within the target's limits"))
        except Exception as problem:  # a user's own strategy
            text = str(problem) if isinstance(problem, BadInput) else summarise(problem)
            return Finding(Verdict("error", detail=f"the clause's cases could not be made: {text}"))

    def _last_failure(self, check: Check, scope: Scope) -> Case | None:
        """A control has none: it must be caught afresh."""
        case = self.settings.last_failures.case_of(blank_result(check, self._hardware))
        return None if case is None or check.as_control or _refusal(scope.target, case) else case

    def _budget(
        self, check: Check, scope: Scope, excuses: _Excuses = _nothing, quick: bool = False
    ) -> Budget:
        """A `quick` search neither shrinks a failure nor sees that it repeats."""
        settings, fault, clause = self.settings, check.target.fault, find_clause(check.clause)
        timeout = settings.timeout_on(scope.device)
        # A caught control needs no small case, except to prove that hangs and crashes get one.
        quick |= bool(check.as_control and fault and not {"hang", "crash"} >= set(fault.kinds))
        return Budget(
            cases=settings.profile.cases_for(scope.device, clause),
            timeout=min(timeout, fault.timeout) if fault and fault.timeout else timeout,
            shrink_seconds=0 if quick else settings.shrink_seconds,
            seed=seed_for(clause.id, settings.seed),
            confirm=not quick,
            excuses=excuses,
            suspects=lambda case: find_contract(clause.contract).suspects(case, check.target),
            earlier_hang=self._hangs.get(check.target),
        )

    def _start(self, check: Check, budget: Budget) -> Search:
        start = functools.partial(self.executor.start, check.target, check.clause)
        search = Search(start, self.executor.reset, budget)
        self._progress.follow(f"{check.clause}[{check.target.name}]", search.finding.state)
        return search

    def _record(self, result: Result, finding: Finding) -> None:
        verdict, case, saved = finding.verdict, finding.case, self.settings.saved
        result.outcome, result.kind, result.detail = verdict.outcome, verdict.kind, verdict.detail
        result.cases, result.blamed, result.repeats = finding.cases, verdict.stage, finding.repeats
        result.output = verdict.output if verdict.outcome != "not-run" else ""
        result.symptom, result.failure_rate = verdict.symptom, verdict.failure_rate
        result.idle = finding.idle and verdict.outcome in ("pass", "known")
        result.search_seconds, result.exhausted = round(finding.seconds, 3), finding.exhausted
        result.simulated = sorted(finding.simulated)
        result.expected = any(each.is_met_by(result) for each in self.settings.expected)
        if case:
            result.case, result.case_text = loosen(case), case.describe()
            result.case_origin = finding.origin
        if how := conditions_of(case).describe():
            result.case_text += f"\ncalled {how}"
            result.detail += f", {how}" * (verdict.symptom == "crash")
        if case and verdict.kind and not result.is_control:
            result.pictures = list(verdict.pictures or [case.picture()])
        if saved and result.checked:
            result.inputs = self._fingerprint(result.contract, saved.case)
            if saved.inputs and result.inputs:
                same = "the same bits as" if saved.inputs == result.inputs else "NOT the same as"
                result.inputs_note = f"the inputs are {same} on {saved.hardware}"
        elif case and result.outcome == "violation" and not result.is_control:
            result.inputs = self._fingerprint(result.contract, case)

    def _fingerprint(self, contract: str, case: Case) -> str | None:
        try:
            digest: str | None = self.executor.compute(_FINGERPRINT, contract, case)
        except BadInput:  # the verdict stands without it
            return None
        return digest


def _refusal(target: Target, case: Case) -> str | None:
    """Only a worker can tell of saved tensors."""
    return None if isinstance(case, Dump) else find_contract(target.contract).refusal(case, target)


def _refusal_to_replay(target: Target, case: Case) -> str | None:
    """A case may have come from any model's config, so only what the target states can stop it."""
    return _refusal(target, case) and _refusal(opened_to(target, case), case)


def _fits(target: Target, case: Case) -> bool:
    wanted = find_contract(target.contract).case
    if not isinstance(case, wanted):
        raise BadInput(f"it needs a {wanted.__name__}, and drew a {type(case).__name__}")
    return not _refusal(target, case)


def _excused(finding: Finding, case: Case | None, verdict: Verdict) -> Finding:
    return dataclasses.replace(
        finding, case=case, verdict=dataclasses.replace(verdict, outcome="known")
    )
