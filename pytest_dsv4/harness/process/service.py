"""What the worker does: describe its device, list targets, and judge cases."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import functools
import importlib.metadata
import os
import pickle
import pkgutil
import platform
import resource
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from pytest_dsv4.core.clauses import find_clause
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.errors import AdapterError, BadInput, NotRun, Violation, summarise
from pytest_dsv4.core.targets import Device, Target
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.process import loading
from pytest_dsv4.harness.process.messages import DUMP_STACK, Declared, Hardware, Order, Setup
from pytest_dsv4.harness.run import accelerator, blame, memory
from pytest_dsv4.harness.run.activity import Reporter
from pytest_dsv4.harness.run.subject import Subject, repaired_interpreter

_resolved = functools.cache(pkgutil.resolve_name)
_code_at = functools.cache(loading.member)


class Service:
    def __init__(
        self,
        device: Device | None,
        reporter: Reporter,
        on_failure: Callable[[Exception], None] = lambda problem: None,
    ) -> None:
        """`device` is None in the worker that is asked whether there is a GPU."""
        self._on_failure = on_failure
        self._device = device
        self._reporter = reporter
        torch.set_num_threads(1)  # the host's tensors are small, and xdist wants the cores
        if device == "cpu":
            os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        elif device:
            os.environ.pop("TRITON_INTERPRET", None)

    def hardware(self) -> Hardware:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        for name in ("triton", "hypothesis", "pytest", "pytest-dsv4"):
            try:
                versions[name] = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                versions[name] = "not installed"
        device = self._device or accelerator.found()
        name, count, family = accelerator.describe(device)
        if device == "cuda":
            versions["cuda"] = str(torch.version.cuda)
        return Hardware(device, name, versions, count, family)

    def discover(self, source: str) -> Declared:
        self._prepare()
        targets, clauses = loading.discover(source), loading.load_clauses(source)
        return Declared(targets, bool(clauses), loading.own_files(source))

    def compute(self, function: str, *arguments: object) -> Any:
        """Call `module:function`, which needs torch. It is given the device first."""
        self._prepare()
        try:
            return pkgutil.resolve_name(function)(self._device, *arguments)
        except (AdapterError, MemoryError, RuntimeError) as problem:
            raise BadInput(summarise(problem)) from None

    def judge(self, target: Target, clause: str, case: Case, clause_source: str = "") -> Verdict:
        surroundings = find_contract(target.contract).surroundings
        with surroundings(case, target) if surroundings else contextlib.nullcontext():
            return self._judge(target, clause, case, clause_source)

    def _judge(self, target: Target, clause: str, case: Case, clause_source: str) -> Verdict:
        assert self._device is not None
        try:
            self._prepare()
            if clause_source:
                loading.load_clauses(clause_source)
            subject = Subject(
                target, _code_at(target.source, target.attribute), self._device, self._reporter
            )
        except BadInput as problem:
            return Verdict("error", detail=str(problem))
        memory.trim(subject.device)
        involved = [subject, *subject.stages]
        launches = self._interpreted_launches()
        try:
            _run(subject, clause, case)
            verdict = Verdict("pass", detail=subject.note)
        except Exception as problem:
            self._on_failure(problem)
            verdict = _verdict_for(problem)
        blind_spot = next(filter(None, (part.blind_spot for part in involved)), None)
        if blind_spot and verdict.kind in ("wrong", "unstable"):
            verdict = Verdict("not-run", detail=blind_spot)
        simulated = {what for part in involved for what in part.simulated}
        simulated.update(filter(None, (part.target.keywords.simulated for part in involved)))
        if self._interpreted_launches() > launches:
            simulated.add("Triton kernels ran in the interpreter")
        spoils = verdict.spoils_worker or any(part.spoils_worker for part in involved)
        idle = not any(part.worked for part in involved)
        return dataclasses.replace(
            verdict, simulated=tuple(simulated), spoils_worker=spoils, idle=idle
        )

    def _prepare(self) -> None:
        if self._device == "cpu":
            interpreter = repaired_interpreter()
            self._reporter.progress = lambda: int(interpreter.programs)

    def _interpreted_launches(self) -> int:
        return int(repaired_interpreter().launches) if self._device == "cpu" else 0


def _run(subject: Subject, clause: str, case: Case) -> None:
    contract = find_contract(subject.target.contract)
    trial = _resolved(contract.trial)(case, subject)
    rule = find_clause(clause)
    try:
        rule.body(trial)
    except BaseException as problem:
        if reason := blame.skip_reason(problem):
            raise NotRun(reason) from None
        # Ours raise `Violation`, so there an assertion is a fault of the harness.
        asserted = isinstance(problem, AssertionError) or type(problem).__name__ == "Failed"
        if asserted and rule.source:
            raise Violation("wrong", summarise(problem), "assertion") from problem
        raise


def _verdict_for(problem: Exception) -> Verdict:
    if isinstance(problem, Violation):
        return Verdict(
            "violation",
            problem.kind,
            str(problem),
            stage=problem.stage,
            pictures=problem.pictures,
            symptom=str(problem.symptom),
            failure_rate=problem.failure_rate,
        )
    if isinstance(problem, NotRun):
        return Verdict("not-run", detail=str(problem))
    if isinstance(problem, AdapterError):
        return Verdict("error", detail=str(problem))
    trace = "".join(traceback.format_exception(problem)).rstrip()
    return Verdict("error", detail=f"the harness failed:\n{trace}", spoils_worker=True)


def serve(connection: Connection, after_each: Callable[[], None]) -> None:
    """The worker's main loop: answer each `Order` or `(method, arguments)`."""
    setup: Setup = connection.recv()
    os.environ.clear()
    os.environ.update(setup.environment)
    os.chdir(setup.folder)
    sys.path[:] = setup.path
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and many
    faulthandler.enable(all_threads=False)
    faulthandler.register(DUMP_STACK, all_threads=False)
    reporter = Reporter(connection.send)
    reporter.watch_this_thread()
    service = Service(setup.device, reporter)
    check_in = functools.lru_cache(1)(pickle.loads)
    log, passed = os.dup(1), True
    while True:
        message = connection.recv()
        if isinstance(message, Order):
            if message.follows and not passed:
                continue
            os.ftruncate(log, 0)
            target, clause, source = check_in(message.check)
            message = "judge", (target, clause, pickle.loads(message.case), source)
        try:
            reply = getattr(service, message[0])(*message[1])
        except BadInput as problem:
            reply = problem
        passed = getattr(reply, "outcome", None) == "pass" and not reply.spoils_worker
        after_each()
        with reporter.lock:
            connection.send(reply)
