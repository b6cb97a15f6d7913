"""`--dsv4-model`: every case has that model's shapes, and a config loads or says what it lacks."""

import json

import pytest
from generating import generated

import pytest_dsv4 as dsv4
from pytest_dsv4.core.clauses import Scope, clauses_of, find_clause
from pytest_dsv4.core.contracts import REFERENCES, find_contract
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import BadInput, NotRun
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.narrowing import narrowed, scope_for
from pytest_dsv4.harness.process.loading import discover
from pytest_dsv4.report import configs
from pytest_dsv4.report.configs import read_config

FLASH = {
    "model_type": "deepseek_v4",
    "num_attention_heads": 64,
    "head_dim": 512,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "compress_ratios": [0, 0, 4, 128, 4, 0],
    "max_position_embeddings": 1048576,
    "sliding_window": 128,
}
V41 = {
    **FLASH,
    "n_routed_experts": 384,
    "compress_ratios": [0, 2, 2, 1],
    "dspark_block_size": 5,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}
SAVED = {**FLASH, "compress_ratios": None, "compress_rates": {"sparse": 4, "heavy": 128}}
TARGETS = {(target.contract, target.name): target for target in discover(REFERENCES)}


def config_file(folder, fields, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(fields, indent=2), encoding)
    return folder / "config.json"


def cases_of(contract, name, model, device="cuda"):
    whole = Scope(TARGETS[contract, f"reference/{name}"], device, "ci")
    for clause in clauses_of(contract).values():
        try:
            scope = scope_for(clause, whole, MODELS[model])
        except NotRun:
            continue
        for case in (*generated(clause, scope, 8), *clause.pinned(scope)):
            assert find_contract(contract).refusal(case, scope.target) is None, clause.id
            yield case


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("model", "most"), [("flash", 64), ("pro", 128), ("v4.1", 64)])
def test_attention_has_the_heads_of_every_tensor_parallel_size(model, most, device):
    cases = list(cases_of("attention", "two-caches", model, device))
    assert {case.heads for case in cases} == {most // 2**n for n in range(most.bit_length())}
    caches = [cache for case in cases for cache in case.caches.values()]
    if model == "v4.1":
        assert {cache.k for cache in caches} <= {128, 192, 512, 640}
        assert {32, 64} <= {cache.page_size for cache in caches} <= {32, 64, 128, 256}
        assert len({cache.format for cache in caches}) == 5
    else:
        assert {(cache.format, cache.page_size in (2, 64, 256)) for cache in caches} == {
            ("v4", True)
        }
        assert {MODELS[model].index_topk, 8192} <= {cache.k for cache in caches}


@pytest.mark.parametrize(
    ("model", "k", "widest", "routers", "ratios"),
    [
        ("flash", 512, 2**18, {(256, 6)}, {4, 128}),
        ("pro", 1024, 2**18, {(384, 6)}, {4, 128}),
        ("v4.1", 512, 2**20, {(384, 6), (128, 3)}, {1, 2}),
    ],
)
def test_the_other_contracts_keep_to_the_model(model, k, widest, routers, ratios):
    selections = list(cases_of("topk", "per-row", model))
    assert ({case.k for case in selections}, max(c.width for c in selections)) == ({k}, widest)
    for contract, name in (("router", "router"), ("launch", "launch")):
        assert {(c.experts, c.top_k) for c in cases_of(contract, name, model)} == routers
    batches = list(cases_of("metadata", "varlen", model))
    assert {case.compress_ratio for case in batches} == ratios
    assert max(case.next_n for case in batches) == MODELS[model].next_n
    assert {case.topk.k for case in cases_of("decode", "paged-step", model)} == {k}


def test_a_declared_limit_still_holds():
    def attend(q, kv, indices): ...

    target = declared(dsv4.target("attention", heads=(16, 128), k=(640, 700))(attend))
    limits = narrowed(target, MODELS["flash"]).keywords
    assert (limits.heads, limits.k) == ((16,), (640,))
    with pytest.raises(NotRun, match=r"declares k=\(640, 700\), and the model has \(128, 1024"):
        narrowed(target, MODELS["pro"])


@pytest.mark.parametrize(
    ("fields", "model"),
    [(FLASH, "flash"), (SAVED, "flash"), ({"text_config": V41, "vision_config": {}}, "v4.1")],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_its_models_shapes(tmp_path, fields, model, encoding):
    path = config_file(tmp_path, fields, encoding)
    assert vars(read_config(path)) == {**vars(MODELS[model]), "name": str(path)}
    assert read_config(tmp_path) == read_config(path)


@pytest.mark.parametrize(
    "field",
    [
        "num_attention_heads",
        "index_topk",
        "n_routed_experts",
        "num_experts_per_tok",
        "routed_scaling_factor",
        "compress_ratios",
    ],
)
def test_a_field_that_is_missing_or_wrong_is_named(tmp_path, field):
    with pytest.raises(BadInput, match=f"config.json: it lacks the field '{field}'$"):
        read_config(config_file(tmp_path, {k: v for k, v in FLASH.items() if k != field}))
    for wrong in ("many", -1, 10**9, True, [0], float("nan")):
        with pytest.raises(BadInput, match=f"config.json: {field} must"):
            read_config(config_file(tmp_path, {**FLASH, field: wrong}))


def test_a_run_on_a_config_finds_a_fault_at_its_shape_and_replays_it_without_the_config(repo):
    repo.targets(
        """
        @dsv4.target("topk", capturable=False)
        def my_topk(scores, lengths, out, k):
            my_library.top_k(scores, lengths, out[:, : k // 512 * 512])

        @dsv4.target("topk", k=512)
        def only_512(scores, lengths, out):
            my_library.top_k(scores, lengths, out)
        """
    )
    config_file(repo.path, {**FLASH, "index_topk": 768})
    run = repo.check("exact-set", "--dsv4-model=config.json", "--dsv4-shrink-time=0")
    found, limited = repo.report()["results"]
    assert (found["outcome"], found["case"]["k"]) == ("violation", 768)
    assert limited["detail"] == "declares k=(512,), and the model has (768,)"
    run.stdout.fnmatch_lines(["dsv4: device cpu *, model */config.json"])
    assert repo.run(*found["again"].split()[3:]).parseoutcomes() == {"failed": 1}


def test_an_unknown_model_gets_one_message(repo):
    run = repo.run("--dsv4-model=flush")
    run.stderr.fnmatch_lines(
        ["*(did you mean 'flash'?); valid: flash, pro, v4.1, or a config.json"]
    )
    assert run.ret == pytest.ExitCode.USAGE_ERROR


def test_the_largest_config_that_loads_can_be_generated(tmp_path):
    largest = {
        "num_attention_heads": configs.MAX_HEADS,
        "index_topk": configs.MAX_K,
        "n_routed_experts": configs.MAX_EXPERTS,
        "num_experts_per_tok": configs.MAX_TOP_K,
        "compress_ratios": [4, configs.MAX_RATIO],
        "dspark_block_size": configs.MAX_NEXT_N - 1,
    }
    model = read_config(config_file(tmp_path, {**FLASH, **largest}))
    checks = {
        "attention.every-key": "two-caches",
        "topk.exact-set": "per-row",
        "router.ties": "router",
        "metadata.compress-ratio": "varlen",
    }
    for clause, name in checks.items():
        whole = Scope(TARGETS[clause.partition(".")[0], f"reference/{name}"], "cuda", "ci")
        assert generated(find_clause(clause), scope_for(find_clause(clause), whole, model), 10)
