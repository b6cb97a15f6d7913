"""A script states the oracle again, so the two must agree: on each control, and on right code."""

import contextlib
import functools

import pytest

from pytest_dsv4.contracts.buffers import bytes_of
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.clauses import Scope, find_clause
from pytest_dsv4.core.contracts import CONTROLS, find_contract
from pytest_dsv4.harness.process.worker import Worker
from pytest_dsv4.harness.search.search import Budget, Search
from pytest_dsv4.report.results import Result

RIGHT = {
    "compress": ("rounds-at-every-stage",),
    "mhc": ("mhc-norms-first", "mhc-never-rounds", "mhc-folded-weights"),
    "slots": ("holes-stay-in-place", "junk-past-the-count"),
    "gather": ("gather-rewrites-all-rows", "gather-for-finite-normals"),
    "store": ("ties-to-zero", "a-step-at-a-time"),
    "topk": ("returns-its-indices", "torch-sort", "highest-ties"),
    "metadata": ("pads-with-one", "built-on-the-host"),
    "router": ("float64-router", "router-highest-ties", "torch-router", "clamps-token-ids"),
    "indexer": ("scales-first-then-masked", "uneven-shares"),
    "attention": ("four-roundings", "keys-backwards"),
}
NEED_AN_EARLY_RELEASE = ("mhc.pdl-wait", "router.pdl-wait", "router.pdl-bias", "router.pdl-bits")


def is_too_large(contract, case):
    roles = find_kernel(contract).buffers.values()
    given = [role for role in roles if role.when(case)]
    is_vast = any(role.rows_before(case) for role in given)
    return is_vast or sum(bytes_of(role, case) for role in given) > 64 * 2**20


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("contract", RIGHT)
def test_a_controls_script_fails_and_passes_on_a_legal_variant(contract, device):
    statuses, due = {}, {}
    with contextlib.closing(Worker(device, 600)) as worker:
        targets = {t.name: t for t in worker.discover(CONTROLS).targets if t.contract == contract}
        for control in (target for target in targets.values() if target.fault):
            clause, scope = find_clause(control.fault.clause), Scope(control, device, "ci")
            ends_the_process = {"hang", "crash"} & set(control.fault.kinds)
            a_cpu_can = device == "cuda" and not clause.needs  # and GPU time is dear
            if ends_the_process or clause.obstacle(scope) or a_cpu_can:
                continue
            start = functools.partial(worker.start, control, clause.id)
            found = Search(start, worker.reset, Budget(64, 60, 0, 0, False)).run(
                clause.cases(scope), ()
            )
            result = Result("", clause.id, "required", "", "violation", device, "")
            result.kind, result.detail = found.verdict.kind, found.verdict.detail
            legal = (
                variant
                for variant in (targets[f"variants/{name}"] for name in RIGHT[contract])
                if not clause.obstacle(Scope(variant, device, "ci"))
                and not find_contract(contract).refusal(found.case, variant)
            )
            for target in filter(None, (control, next(legal, None))):
                key = (control.name, target.name)
                statuses[key] = worker.compute("script_statuses:status", target, found.case, result)
                replays = clause.id in NEED_AN_EARLY_RELEASE or is_too_large(contract, found.case)
                replays |= found.case.conditions is not None
                due[key] = None if replays else int(target is control)
    assert statuses == due
    assert {0, 1} <= set(due.values())
