"""What a dispatch clause's body receives. The case's FlashInfer is already the importable one."""

from __future__ import annotations

import contextlib
import importlib
import logging
import logging.handlers
import re
import traceback
import types
from collections.abc import Iterator

from pytest_dsv4.contracts.dispatch import behaviour
from pytest_dsv4.contracts.dispatch.cases import DispatchCase, Question
from pytest_dsv4.contracts.dispatch.limits import limits_of
from pytest_dsv4.contracts.dispatch.oracle import BROKEN, REAL
from pytest_dsv4.core.errors import AdapterError, Violation, summarise
from pytest_dsv4.harness.run import blame
from pytest_dsv4.harness.run.subject import Subject


class DispatchTrial:
    def __init__(self, case: DispatchCase, subject: Subject) -> None:
        self.case = case
        self._subject = subject
        self._version = ""
        if case.shape == "installed":
            self._version = _installed_version()
            self._served = behaviour.served_now()
        else:
            subject.simulated.add("FlashInfer was a stub")
            self._served = {**REAL, **BROKEN}[case.shape]
        self._target = subject.start({})

    def expect_legal_answers(self) -> None:
        for question in self.case.questions:
            self._expect_legal(question)

    def expect_one_read(self) -> None:
        self._subject.spoils_worker = True  # the next case needs a target that has read nothing
        reads, readers = _watch_reads(), []
        for question in self.case.questions:
            reads.clear()
            self._expect_legal(question)
            if reads:
                readers.append(question)
        if len(readers) > 1:
            seen = f"it read FlashInfer again for {readers[1].describe()}"
            raise Violation("wrong", seen, "reads-again")

    def expect_one_line_for_each_head_count(self) -> None:
        self._subject.spoils_worker = True  # the next case needs a target that has logged nothing
        seen = set()
        with _watching_log(limits_of(self._subject.target).logger) as log:
            for question in self.case.questions:
                log.flush()
                path = "native" if self._expect_legal(question) else "padded"
                lines = [record.getMessage() for record in log.buffer]
                due = 0 if question.num_heads in seen else 1
                seen.add(question.num_heads)
                words = {str(question.num_heads), path, self._served.form}
                if len(lines) != due:
                    raise Violation(
                        "wrong",
                        f"{question.describe()}: logged {lines}; {due} was due",
                        "log-count",
                    )
                if due and (missing := words - set(re.findall(r"[a-z]+|\d+", lines[0].lower()))):
                    raise Violation(
                        "wrong", f"the line {lines[0]!r} lacks {sorted(missing)}", "log-words"
                    )

    def expect_a_matching_stub(self) -> None:
        stub, differences = behaviour.nearest_stub()
        if differences:
            lines = "\n  ".join(differences)
            drift = Violation(
                "wrong", f"it matches no stub; from the nearest, {stub}:\n  {lines}", "drift"
            )
            drift.stage = self._version  # the target has done nothing wrong
            raise drift
        self._subject.note = f"{self._version} behaves as the stub {stub}"

    def _expect_legal(self, question: Question) -> bool:
        native, named = self._ask(question), self._subject.target.inputs
        if native and not self._served.allows(question, named):
            why = (
                "the override is on" if question.force_padded else "FlashInfer does not serve that"
            )
            raise Violation(
                "wrong", f"{question.describe()}: it said native, but {why}", "says-native"
            )
        if not native and self._served.demands(question, named):
            raise Violation(
                "wrong", f"{question.describe()}: it said padded, but that is served", "says-padded"
            )
        return native

    def _ask(self, question: Question) -> bool:
        try:
            with self._subject.running():
                self._target.plan(vars(question))
                return bool(self._target(vars(question)))
        except AdapterError as problem:
            if problem.__cause__ and _about_flashinfer(problem.__cause__):
                raise blame.raised(problem.__cause__) from problem.__cause__
            raise


def _about_flashinfer(problem: BaseException) -> bool:
    """Elsewhere these mean broken glue. Here they are the very fault, if FlashInfer caused them."""
    frames = traceback.walk_tb(problem.__traceback__)
    modules = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    if "flashinfer" in modules or (problem.__cause__ and _about_flashinfer(problem.__cause__)):
        return True
    if isinstance(problem, ImportError):
        return (problem.name or "").partition(".")[0] == "flashinfer"
    if isinstance(problem, AttributeError):
        owner = problem.obj if isinstance(problem.obj, types.ModuleType) else None
        return (owner.__name__ if owner else type(problem.obj).__module__).startswith("flashinfer")
    return isinstance(problem, TypeError) and not re.search(r"\(\).* argument", str(problem))


def _installed_version() -> str:
    try:
        package = importlib.import_module("flashinfer")
    except Exception as problem:
        raise AdapterError(f"flashinfer failed to import: {summarise(problem)}") from None
    return f"flashinfer {getattr(package, '__version__', 'of unknown version')}"


def _watch_reads() -> list[str]:
    reads: list[str] = []

    class Watched(types.ModuleType):
        def __getattribute__(self, name: str) -> object:
            if name in (behaviour.TABLE, behaviour.QUERY):
                reads.append(name)
            return super().__getattribute__(name)

    # The stub is dropped after the case, so there is nothing to restore.
    for name in ("flashinfer.mla", behaviour.TABLE_MODULE):
        importlib.import_module(name).__class__ = Watched
    return reads


@contextlib.contextmanager
def _watching_log(name: str | None) -> Iterator[logging.handlers.BufferingHandler]:
    logger, handler = logging.getLogger(name), logging.handlers.BufferingHandler(capacity=10**6)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
