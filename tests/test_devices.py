"""A device that is neither a CPU nor CUDA's. No real card of such a type has run the suite."""

from pathlib import Path

import pytest

from pytest_dsv4.core.declaring import declared, target
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.pipelines import pipeline

TARGETS = """
    from pytest_dsv4.contracts.router.intervals import exact_scores

    @dsv4.target("topk", k=512, max_rows=2, max_width=4096, devices="toy")
    def right(scores, lengths, out):
        assert {scores.device.type, lengths.device.type, out.device.type} == {"toy"}
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=512, max_rows=2, max_width=4096)
    def rounded(scores, lengths, out):
        my_library.top_k(scores.bfloat16(), lengths, out)

    @dsv4.target("topk", k=512, max_rows=2, max_width=4096)
    def scribbles(scores, lengths, out):
        my_library.top_k(scores, lengths, out)
        lengths.zero_()

    @dsv4.target("topk", devices=("cpu", "cuda"))
    def elsewhere(out): ...

    @dsv4.target("router", max_rows=4)
    def router(logits, bias, top_k, scale):
        scores = exact_scores(logits.cpu()).float().to(logits.device)
        ids = (scores + bias).topk(top_k).indices
        weights = scores.gather(1, ids)
        return weights / weights.sum(1, keepdim=True) * scale, ids.int()
"""
LACKS = {
    "graph-replay": "this torch has no streams on toy",
    "current-stream": "this torch has no streams on toy",
    "bounds": "unmapped pages need an NVIDIA GPU",
}


@pytest.fixture
def toy(repo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("toy_device")), prepend=":")
    repo.targets(TARGETS)
    return repo


def test_it_is_found_judged_on_the_host_and_what_it_lacks_is_not_run(toy):
    of_right = f"right and ({' or '.join(LACKS)} or own-memory)"
    chosen = f"exact-set or router.weights or ({of_right})"
    toy.check(chosen, "--dsv4-device=auto", "--dsv4-shrink-time=1")

    results = toy.results()
    assert toy.report()["environment"]["device"] == "toy"
    assert {
        name: r["kind"] or r["outcome"]
        for (c, name), r in results.items()
        if c.endswith(("set", "weights"))
    } == {
        "right": "pass",
        "rounded": "wrong",
        "scribbles": "stray-write",
        "elsewhere": "not-run",
        "router": "pass",
    }
    assert {name: results[f"topk.{name}", "right"]["detail"] for name in LACKS} == LACKS
    assert results["topk.own-memory", "right"]["outcome"] in ("pass", "not-run")
    assert (
        "device='toy'"
        in (toy.path / results["topk.exact-set", "rounded"]["script_file"]).read_text()
    )


def test_one_that_torch_does_not_see_gets_one_message(toy):
    run = toy.check("exact-set", "--dsv4-device=xpu")
    run.stderr.fnmatch_lines(["*the device is set to xpu, but torch * sees only toy and cpu"])


def test_a_chain_runs_where_all_its_stages_do():
    lengths = target("metadata")(lambda seq_lens: None)
    chain = declared(pipeline(lengths, target("topk", devices="npu")(lambda out: None)))
    assert [chain.runs_on(device) for device in ("npu", "cuda")] == [True, False]
    with pytest.raises(BadInput, match=r"cuda \(ROCm too\) or xpu, got 'rocm'"):
        target("topk", devices="rocm")(lambda out: None)
