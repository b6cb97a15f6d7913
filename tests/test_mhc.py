"""mHC's strategies, and its oracle at the edges of what is legal."""

import dataclasses
import functools
import inspect

import pytest
import torch
from generating import all_cases, searched, staged

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.fingerprints import fingerprint
from pytest_dsv4.contracts.mhc import bounds, variants
from pytest_dsv4.contracts.mhc.cases import MhcCase, Parts, Token
from pytest_dsv4.contracts.mhc.limits import parts_of, refusal
from pytest_dsv4.contracts.mhc.oracle import Mixed
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import BadInput, NotRun, Violation
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed
from pytest_dsv4.testing import trial

PRE, POST = "streams fn scale base", "x streams post comb"
KINDS = tuple(map(Token, ("single", "sparse", "edges", "noise", "outliers", "zero")))


def naming(inputs, **keywords):
    def step(): ...

    names = dict.fromkeys(inputs.split())
    step.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names
    )
    return declaration(dsv4.target("mhc", **keywords)(step))


@pytest.mark.parametrize(
    ("inputs", "only", "results"),
    [
        (PRE, None, "layer_input next_post next_comb"),
        (POST, None, "new_streams"),
        (f"{POST} {PRE}", None, "new_streams layer_input next_post next_comb"),
        (f"{PRE} pre_mix", None, "layer_input next_post next_comb next_pre"),
        (PRE, "layer_input", "layer_input"),
        (PRE, "mixes", "next_post next_comb next_pre"),
        (f"{POST} pre_mix", None, "new_streams layer_input"),
        ("embedding", None, "new_streams"),
        ("streams", None, "layer_input"),
    ],
)
def test_what_a_target_names_decides_what_it_returns(inputs, only, results):
    assert parts_of(naming(inputs, only=only)).results == results.split()


@pytest.mark.parametrize(
    "target",
    [
        naming(f"{POST} {PRE} pre_mix norm_weight", repeatable=True, batch_invariant=True),
        naming(f"{PRE} norm_weight", requires="norm_weight", hidden=8, max_rows=1, norm_eps=1e-20),
        naming(f"{PRE} norm_weight", only="mixes", min_rows=32, max_rows=2000),
        naming("embedding", empty_batches=False),
    ],
)
def test_cases_keep_to_the_limits(target):
    for clause, case in all_cases(target, "cuda", 6):
        assert refusal(case, target) is None, (clause.id, case.describe())


def test_a_run_reaches_every_width_and_the_edges_of_tiles_with_few_compiles():
    scope = Scope(naming(f"{POST} {PRE}"), "cuda", "ci")
    clauses = (clause for clause in clauses_of("mhc").values() if not clause.obstacle(scope))
    cases = [case for clause in clauses for case in searched(clause, scope, 0)]
    assert {0, 1, 8, 16, 17, 32, 33, 64, 1024, 4097} <= {case.tokens for case in cases}
    assert {case.hidden for case in cases} == {4096, 5120, 7168}
    # Engines choose a split, and compile for it, by the number of tiles of 64 tokens.
    assert len({(case.hidden, -(-case.tokens // 64)) for case in cases if case.tokens}) == 6


def test_a_model_keeps_a_target_to_its_width():
    assert [narrowed(naming(PRE), m).keywords.hidden for m in MODELS.values()] == [
        (4096,),
        (7168,),
        (5120,),
    ]
    with pytest.raises(NotRun, match="hidden"):
        narrowed(naming(PRE, hidden=5120), MODELS["pro"])


@pytest.mark.parametrize(
    "keywords", [{"hidden": 4}, {"min_rows": 9, "max_rows": 8}, {"norm_eps": 0}]
)
def test_a_limit_that_cannot_be_met_is_refused(keywords):
    with pytest.raises(BadInput, match=next(iter(keywords))):
        naming(PRE, **keywords)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_case_keeps_its_bits(device):
    parts, steps = Parts(posts=True, carries=True), (KINDS, (Token("noise", -33), Token("nan")))
    case = MhcCase(7, 320, steps, parts, True, "sparse", -3, "triangular", seed=5)
    assert fingerprint(device, "mhc", case) == "1afe6f952e247855a4ce6793982b2a0b"


def test_a_token_is_the_same_in_a_batch_of_any_size_and_unlike_the_others():
    case = MhcCase(40, 64, ((Token(), Token("sparse")),), Parts(posts=True))
    many, few = staged("mhc", case), staged("mhc", dataclasses.replace(case, tokens=3))
    for name in POST.split():
        assert many[name][:3].equal(few[name])
        assert len(many[name].float().unique(dim=0)) >= 38


# The oracle


@functools.cache
def given(base="triangular", gain=0, hidden=256, tokens=48):
    return staged("mhc", MhcCase(tokens, hidden, (KINDS,), gain=gain, base=base))


def symptom(inputs, precision="float32", **results):
    try:
        Mixed(inputs, results, precision, 1e-6).expect_right()
    except Violation as violation:
        return violation.symptom
    return None


def comb_logits(inputs, precision="float32"):
    streams = bounds.Streams(inputs["streams"].double())
    weights = {name: inputs[name].double() for name in ("fn", "scale", "base")}
    logits, error = bounds._logits(streams, weights, precision, 1e-6)
    return logits[:, 8:].reshape(-1, 4, 4), error[:, 8:].reshape(-1, 4, 4)


def sinkhorn(logits, rounds=20, eps=1e-6):
    matrix = logits.float().softmax(2) + eps
    for axis in ([1, 2] * rounds)[:-1]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


@pytest.mark.parametrize("precision", bounds.PRODUCT_ERROR)
@pytest.mark.parametrize("base", ["noise", "diagonal", "triangular", "huge"])
def test_logits_at_any_corner_of_their_bounds_give_a_legal_comb(precision, base):
    logits, error = comb_logits(inputs := given(base), precision)
    for seed in range(8):
        signs = (
            torch.randint(2, logits.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        )
        assert symptom(inputs, precision, next_comb=sinkhorn(logits + signs * error)) is None


@pytest.mark.parametrize("rounds", [19, 21])
@pytest.mark.parametrize(("precision", "gain"), [("float32", 0), ("tf32", 0), ("bfloat16", -6)])
def test_one_round_too_few_or_too_many_shows_at_a_models_width(precision, gain, rounds):
    inputs = given(gain=gain, hidden=7168, tokens=2)
    comb = sinkhorn(comb_logits(inputs)[0], rounds)
    assert symptom(inputs, precision, next_comb=comb) == "sinkhorn"


def test_sinkhorn_in_logarithms_is_legal():
    logits, _ = comb_logits(inputs := given())
    matrix = (logits.float().softmax(2) + 1e-6).log()
    for axis in ([1, 2] * 20)[:-1]:
        matrix = matrix - matrix.logsumexp(axis, keepdim=True)
    assert symptom(inputs, next_comb=matrix.exp()) is None


def test_a_sum_in_one_chain_that_is_cut_short_at_each_term_is_legal():
    """Worse than any tensor core, on terms of one sign, whose errors all add up."""
    inputs = {**given("noise", tokens=6)}
    inputs.update(streams=inputs["streams"].abs(), fn=inputs["fn"].abs() / 16)
    flat = inputs["streams"].flatten(1).double()
    terms = torch.cat((flat[:, None] * inputs["fn"], flat[:, None] ** 2), 1)
    sums = torch.zeros_like(terms[..., 0])
    for term in terms.unbind(2):
        sums = ((sums + term).view(torch.int64) & -(2**29)).view(torch.float64)
    mixes = sums[:, :24] * (sums[:, 24:] / flat.shape[1] + 1e-6).rsqrt()
    post, comb, pre = variants.split(mixes.float(), inputs["scale"], inputs["base"])
    assert symptom(inputs, next_post=post, next_comb=comb, next_pre=pre) is None


@pytest.mark.parametrize(
    ("comb_of", "due"),
    [
        (sinkhorn, None),
        (lambda logits: sinkhorn(logits).mT, "comb-logits"),
        (lambda logits: sinkhorn(logits.mT).mT, "comb-logits"),
        (lambda logits: sinkhorn(logits, eps=0), "comb-logits"),
        (lambda logits: sinkhorn(logits).half(), "comb-logits"),
        (lambda logits: -sinkhorn(logits), "comb-logits"),
        (lambda logits: sinkhorn(logits) * 1.0001, "column-sums"),
        (lambda logits: sinkhorn(logits, 200), "sinkhorn"),
    ],
    ids=["right", "transposed", "axes", "no eps", "fp16", "negative", "scaled", "converged"],
)
def test_the_symptoms_of_comb(comb_of, due):
    assert symptom(given(), next_comb=comb_of(comb_logits(given())[0])) == due


def test_a_fault_in_a_late_token_is_placed_and_a_nan_token_is_free():
    inputs = staged("mhc", MhcCase(40, 4096, ((Token(), Token("nan")),), Parts(False, embeds=True)))
    new = inputs["embedding"].nan_to_num()[:, None].repeat(1, 4, 1)
    assert symptom(inputs, new_streams=new) is None
    new[38, 3, 4095] += 1
    with pytest.raises(Violation, match=r"token 38: new_streams\[38, 3, 4095\]"):
        Mixed(inputs, {"new_streams": new}, "tf32", 1e-6).expect_right()


def test_a_post_step_that_rounds_its_mixes_is_wrong():
    @dsv4.target("mhc", hidden=64)
    def in_bfloat16(x, streams, post, comb):
        return post.bfloat16()[..., None] * x[:, None] + comb.bfloat16().mT @ streams

    case = MhcCase(1, 64, ((Token(),),), Parts(False, posts=True))
    with pytest.raises(Violation, match="new_streams"):
        next(trial(case, in_bfloat16).eager()).expect_right()
