"""The router's and the launch's strategies, and what a user's own targets meet."""

import functools
from dataclasses import replace

import pytest
import torch
from generating import all_cases, generated, staged

import pytest_dsv4 as dsv4
from pytest_dsv4 import testing
from pytest_dsv4.contracts.fingerprints import fingerprint
from pytest_dsv4.contracts.router.cases import Row
from pytest_dsv4.contracts.router.limits import refusal
from pytest_dsv4.contracts.router.strategies import hashed, v4
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.harness.process.worker import Worker
from pytest_dsv4.harness.search.search import Budget, Search

CLAUSES = clauses_of("router")


def router(**keywords):
    def route(logits, bias, top_k, scale, live_rows, packed, pdl): ...

    claims = {"ties": "lowest", "repeatable": True, "produced_bias": True}
    return declaration(dsv4.target("router", **claims, **keywords)(route))


def layer(**keywords):
    def route(logits, bias, live_rows, packed, input_ids, hash_table, shared_experts): ...

    return declaration(dsv4.target("router", **keywords)(route))


TARGETS = {
    "everything": router(),
    "no features": router(features=(), contiguous=True, non_finite=False, empty_batches=False),
    "aligned": router(views="row-stride", alignment=32, dtypes="bfloat16", max_rows=1),
    "own shapes": router(experts=(2, 9, 1024), top_k=(1, 8), requires=("packed", "live_rows")),
    "hashed and shared": layer(),
    "always shared": router(shared_experts=2),
    "as SGLang's": layer(index_dtypes="int64", table_dtypes="int32", requires="shared_experts"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits(name):
    for clause, case in all_cases(TARGETS[name], "cuda", 15):
        assert refusal(case, TARGETS[name]) is None, (clause.id, case.describe())


def test_only_hardened_clauses_give_extreme_or_non_finite_values_to_live_rows():
    for clause, case in all_cases(TARGETS["everything"], "cpu", 8):
        inputs = staged("router", case)
        live = inputs["logits"][: case.steps[0].live].float()
        if clause.level != "hardened" and clause.id != "router.low-logits" and live.numel():
            lowest = -13 if clause.id == "router.magnitudes" else -2.1
            assert live.topk(case.top_k).values.min() >= lowest, (clause.id, case.describe())
            assert live.max() < 88, (clause.id, case.describe())
            assert inputs["bias"].abs().max() <= 8 or clause.id == "router.bias-tie-rule"


def test_the_gpu_lane_reaches_every_shape_and_type():
    cases = [case for _, case in all_cases(TARGETS["everything"], "cuda", 30)]
    assert {*range(10), 4096, 16384} <= {case.rows for case in cases}
    assert {(384, 6), (256, 6), (128, 3), (33, 3)} <= {(c.experts, c.top_k) for c in cases}
    assert len({(case.dtype, case.bias_dtype) for case in cases}) == 4
    assert len({view for case in cases for view in case.strides.views()}) == 4


def test_new_inputs_stay_out_of_the_clauses_that_came_before_them():
    later = tuple(f"router.{name}" for name in ("hash-", "mixed-", "wild-", "shared-"))
    for clause, case in all_cases(TARGETS["hashed and shared"], "cuda", 10):
        if case.conditions:  # it is another clause's case, in a later clause
            continue
        assert bool(case.shared_experts) == clause.id.startswith("router.shared-")
        assert bool(case.padding_tokens) == (clause.id == "router.wild-token-ids")
        assert not case.table_dtype or clause.id.startswith(later)


@pytest.mark.parametrize(
    ("keywords", "pairs"),
    [
        ({}, {"int32 int32", "int32 int64", "int64 int32", "int64 int64"}),
        ({"index_dtypes": "int32"}, {"int32 int32"}),
        ({"mixed_indices": False}, {"int32 int32", "int64 int64"}),
        ({"index_dtypes": "int64", "table_dtypes": "int32"}, {"int64 int32"}),
    ],
)
def test_a_target_gets_exactly_the_index_types_that_it_declares(keywords, pairs):
    scope = Scope(layer(**keywords), "cpu", "ci")
    clauses = (CLAUSES[f"router.{name}"] for name in ("hash", "mixed-indices", "wild-token-ids"))
    cases = [case for c in clauses if not c.obstacle(scope) for case in generated(c, scope, 15)]
    assert {" ".join(case.index_types) for case in cases} == pairs


@pytest.mark.parametrize(
    "keywords",
    [
        {"table_dtypes": ()},
        {"index_dtypes": "int64", "table_dtypes": "int32", "mixed_indices": False},
        {"shared_experts": -1},
        {"shared_experts": 0, "requires": "shared_experts"},
    ],
)
def test_limits_that_leave_no_case_are_refused(keywords):
    with pytest.raises(BadInput, match=r"table_dtypes|shared_experts"):
        layer(**keywords)


def test_wild_token_ids_lie_in_the_padding_only_and_on_both_sides_of_the_table():
    seen = set()
    for case in generated(CLAUSES["router.wild-token-ids"], Scope(layer(), "cpu", "ci"), 30):
        tokens, live = staged("router", case)["token_ids"], case.steps[0].live
        inside = (tokens >= 0) & (tokens < case.vocabulary)
        assert inside.tolist() == [True] * live + [False] * (case.rows - live)
        assert live < case.rows
        seen.update("end" if token == case.vocabulary else token for token in tokens.tolist())
    assert {-1, "end", 2**28, -(2**28)} <= seen


def test_a_read_just_outside_the_table_finds_no_expert():
    def outside(logits, token_ids, hash_table, live_rows):
        before = hash_table.as_strided((1,), (1,), hash_table.storage_offset() - 1)
        return logits[:, before], before

    case = replace(hashed(v4(Row(), live=0), "int32", "int32"), padding_tokens=(-1,))
    with pytest.raises(dsv4.Violation, match="out of bounds"):
        next(testing.trial(case, dsv4.target("router")(outside)).eager())


def test_tie_cases_tie_at_the_last_rank():
    for name in ("router.tie-rule", "router.bias-tie-rule"):
        cases = generated(CLAUSES[name], Scope(TARGETS["everything"], "cpu", "ci"), 30)
        tied = 0
        for case in cases:
            inputs = staged("router", case)
            scores = torch.nn.functional.softplus(inputs["logits"].float()).sqrt()
            keys = (scores + inputs["bias"]).topk(case.top_k + 1).values
            tied += bool((keys[:, -1] == keys[:, -2]).any())
        assert tied > 0.7 * len(cases), name


@pytest.mark.gpu
def test_a_case_has_the_same_bits_on_a_gpu():
    def digest(case, device):
        return fingerprint(device, "router", case)

    for _, case in all_cases(TARGETS["hashed and shared"], "cpu", 5):
        assert digest(case, "cuda") == digest(case, "cpu"), case.describe()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("control", "clause"), [("skips-the-wait", "pdl-wait"), ("bias-before-the-wait", "pdl-bias")]
)
def test_a_read_before_the_wait_is_caught_with_every_seed(control, clause):
    worker = Worker("cuda", 300)
    try:
        targets = worker.discover("pytest_dsv4.contracts.router.controls").targets
        (target,) = (target for target in targets if target.name == f"controls/{control}")
        cases = CLAUSES[f"router.{clause}"].cases(Scope(target, "cuda", "ci"))
        start = functools.partial(worker.start, target, f"router.{clause}")
        for seed in range(20):
            finding = Search(start, lambda: None, Budget(10, 10, 0, seed)).run(cases, ())
            assert (finding.verdict.kind, finding.repeats) == ("wrong", True), seed
    finally:
        worker.close()


def test_a_users_router_and_launch(repo):
    repo.targets(
        """
        def route(logits, bias, top_k, scale):
            scores = torch.nn.functional.softplus(logits.float()).sqrt()
            ids = (scores + bias).topk(top_k).indices
            taken = scores.gather(1, ids)
            return taken / taken.sum(1, keepdim=True) * scale, ids

        right = dsv4.target("router")(route)

        @dsv4.target("router")
        def swapped(logits, bias, top_k, scale):
            return route(logits, bias, top_k, scale)[::-1]

        @dsv4.target("launch")
        def native(arch):
            return dsv4.Launch(pdl=arch >= 90, waits=False, signals=arch >= 90)

        @dsv4.target("launch")
        def unseen(arch):
            pass
        """
    )
    repo.check("router.weights or one-decision")
    results = {target: result for (_, target), result in repo.results().items()}

    assert results["route"]["outcome"] == "pass"
    assert results["swapped"]["outcome"] == results["unseen"]["outcome"] == "error"
    assert "this one returned (torch.int64, torch.float32)" in results["swapped"]["detail"]
    assert "no Triton launch was seen" in results["unseen"]["detail"]
    assert results["native"]["detail"] == (
        "it was launched with the PDL attribute; the kernel does not wait, and signals"
    )


def test_a_users_hash_router_and_shared_expert(repo):
    repo.targets(
        """
        def weigh(logits, ids, scale, shared):
            taken = torch.nn.functional.softplus(logits.float()).sqrt().gather(1, ids.long())
            pad, columns = torch.nn.functional.pad, (0, shared)
            weights = pad(taken / taken.sum(1, keepdim=True) * scale, columns, value=1)
            return weights, pad(ids, columns, value=logits.shape[1])

        @dsv4.target("router")
        def takes(logits, input_ids, hash_table, scale, shared_experts):
            return weigh(logits, hash_table[input_ids], scale, shared_experts)

        def seven(logits, token_ids, hash_table, scale, input_ids=7):
            assert input_ids == 7  # with a default of its own, it is not an input
            return weigh(logits, hash_table[token_ids], scale, 1)

        @dsv4.target("router", shared_experts=1)
        def declares(logits, token_ids, hash_table, scale):
            return seven(logits, token_ids, hash_table, scale)

        silent = dsv4.target("router")(seven)
        """
    )
    repo.check("router.weights or router.shared-experts")
    results = repo.results()

    assert {check: result["outcome"] for check, result in results.items()} == {
        ("router.weights", "takes"): "pass",
        ("router.weights", "declares"): "pass",
        ("router.weights", "seven"): "violation",
        ("router.shared-experts", "takes"): "pass",
        ("router.shared-experts", "declares"): "pass",
        ("router.shared-experts", "seven"): "not-run",
    }
    assert results["router.weights", "seven"]["symptom"] == "shape"
