"""The cases that clauses generate, for tests of the strategies themselves."""

import itertools

import hypothesis
import torch

from pytest_dsv4.contracts.buffers import Buffers
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.profiles import PROFILES
from pytest_dsv4.harness.search.generating import distinct, seed_for


def generated(clause, scope, count):
    cases = []

    @hypothesis.seed(0)
    @hypothesis.settings(max_examples=count, database=None, deadline=None)
    @hypothesis.given(clause.cases(scope))
    def keep(case):
        cases.append(case)

    keep()
    return cases


def all_cases(target, device, count):
    scope = Scope(target, device, "soak")
    for clause in clauses_of(target.contract).values():
        if not clause.obstacle(scope):
            for case in (*generated(clause, scope, count), *clause.pinned(scope)):
                yield clause, case


def staged(contract, case, step=0, device="cpu"):
    """The tensors of one step, by name."""
    buffers = Buffers(find_kernel(contract), case, torch.device(device))
    buffers.stage(step)
    return buffers.staged


def searched(clause, scope, seed):
    """The cases that a run with this seed generates."""
    count = PROFILES[scope.profile].cases_for(scope.device, clause)
    cases = distinct(clause.cases(scope), seed_for(clause.id, seed))
    return [each.case for each in itertools.islice(cases, count)]
