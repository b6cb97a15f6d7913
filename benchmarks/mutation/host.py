"""Runs the suite on one target and on its mutants, in Triton's interpreter.

A mutant may write anywhere or never end, which is why none goes to a GPU. Each has a process of
its own, forked from the one that has imported the engine.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.mutation.changes import changes_in, statements_in
from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.clauses import Clause, Scope, clauses_of, find_clause
from pytest_dsv4.core.profiles import PROFILES
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.process.in_process import InProcess
from pytest_dsv4.harness.search.generating import seed_for
from pytest_dsv4.harness.search.search import Budget, Search
from pytest_dsv4.plugin.sources import Finder, Request

SURVIVED, UNREACHED, INVALID = "survived", "never ran", "cannot run"
_NOTE = "_note_the_line"


class Host:
    def __init__(self, name: str, seed: int) -> None:
        """Runs the target as released, to learn its functions and the clauses that it passes."""
        self._runner, self._seed = InProcess("cpu"), seed
        found = Finder(self._runner).find(Request(name, Path.cwd()))
        [target] = (each for each in found if find_kernel(each.contract))
        self._scope = Scope(target, "cpu", "ci")
        self._engine = folder_of(name.partition("/")[0])
        self._mutant: str | None = None
        self._reached: set[tuple[str, int]] = set()
        self.lines: dict[str, int] = {}
        """Of each mutant that can be made."""
        self._interpreter = importlib.import_module("triton.runtime.interpreter")
        rewriter = self._interpreter.FunctionRewriter
        rewriter._transform_ast = functools.partialmethod(
            lambda rewriter, own, source: own(rewriter, self._edited(rewriter.fn, source)),
            rewriter._transform_ast,
        )
        clauses = [c for c in clauses_of(target.contract).values() if not c.obstacle(self._scope)]
        self._verdict(clauses[0], most_cases=1)  # imports the engine
        seconds = {}
        for clause in clauses:
            started = time.monotonic()
            if seen := _last_said(functools.partial(self._as_released, clause)):
                seconds[clause.id] = time.monotonic() - started
                self.lines.update(seen[0])
                self._reached.update(seen[1])
        self._passed = [find_clause(id) for id in sorted(seconds, key=seconds.__getitem__)]
        self._deadlines = {id: round(10 + 5 * spent) for id, spent in seconds.items()}

    def fate(self, mutant: str) -> str:
        """The clause that caught it, or how it was not caught."""
        if (mutant.partition(":")[0], self.lines[mutant]) not in self._reached:
            return UNREACHED
        return str(_last_said(functools.partial(self._search, mutant)))

    def _as_released(self, clause: Clause) -> Iterator[object]:
        if self._verdict(clause).outcome == "pass":
            yield self.lines, self._reached

    def _search(self, mutant: str) -> Iterator[str]:
        """A crash or a hang leaves the clause that was under way."""
        self._mutant = mutant
        self._interpreter.InterpretedFunction.rewritten_fn.clear()
        for clause in self._passed:
            yield clause.id
            signal.alarm(self._deadlines[clause.id])
            verdict = self._verdict(clause)
            if verdict.outcome == "error" or verdict.kind == "exception":
                yield INVALID
            if verdict.outcome in ("error", "violation"):
                return
        yield SURVIVED

    def _verdict(self, clause: Clause, most_cases: int | None = None) -> Verdict:
        cases = most_cases or PROFILES["ci"].cases_for("cpu", clause)
        seed = seed_for(clause.id, self._seed)
        start = functools.partial(self._runner.start, self._scope.target, clause.id)
        search = Search(start, self._runner.reset, Budget(cases, 0, 0, seed, confirm=False))
        return search.run(clause.cases(self._scope), clause.pinned(self._scope)).verdict

    def _edited(self, function: Any, source: str) -> str:
        if not Path(function.__code__.co_filename).is_relative_to(self._engine):
            return source
        [tree] = ast.parse(source).body
        assert isinstance(tree, ast.FunctionDef)
        name = function.__qualname__.removesuffix(".kernel")  # of its class, if it has one
        changes = changes_in(tree, name)
        if self._mutant is None:
            self.lines.update((name, change.line) for name, change in changes.items())
            function.__globals__[_NOTE] = lambda *line: self._reached.add(line)
            _note_each_line(tree, name)
        elif self._mutant in changes:
            changes[self._mutant].make()
        return ast.unparse(tree)


def _last_said(work: Callable[[], Iterator[object]]) -> Any:
    """By a fork of this process, before it ended in any way."""
    ours, theirs = multiprocessing.Pipe()
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            for said in work():
                theirs.send(said)
        finally:
            os._exit(0)
    theirs.close()
    last = None
    with contextlib.suppress(EOFError):
        while True:
            last = ours.recv()
    os.waitpid(child, 0)
    return last


def _note_each_line(function: ast.FunctionDef, name: str) -> None:
    for node in (function, *statements_in(function)):
        for field in ("body", "orelse"):
            noted = []
            for statement in getattr(node, field, ()):
                noted += ast.parse(f"{_NOTE}({name!r}, {statement.lineno})").body
                noted.append(statement)
            if noted:
                setattr(node, field, noted)
