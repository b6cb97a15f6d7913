"""`--dsv4-tensors`: a call that somebody saved."""

import collections
import dataclasses
import itertools
import os
import shlex

import pytest
import torch
from generating import searched

from pytest_dsv4.contracts import dumps
from pytest_dsv4.contracts.buffers import Buffers
from pytest_dsv4.contracts.kernel import Reads, Updates, find_kernel
from pytest_dsv4.contracts.trial import Trial
from pytest_dsv4.core.clauses import Scope, dump_clauses_of, find_clause
from pytest_dsv4.core.contracts import CONTROLS, REFERENCES, contract_names
from pytest_dsv4.core.dumps import Dump
from pytest_dsv4.core.errors import BadInput, NotRun, Violation
from pytest_dsv4.harness.process.loading import code_of, discover
from pytest_dsv4.harness.run.subject import Subject

TARGETS = """
    @dsv4.target("topk", k=512)
    def right(scores, lengths, out):
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=512)
    def rounded(scores, lengths, out):
        my_library.top_k(scores.half(), lengths, out)

    @dsv4.target("topk", k=512)
    def hangs(scores, lengths, out):
        time.sleep(20 * (lengths == 700).any().item())
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=1024)
    def other_k(scores, lengths, out): ...
"""
# For each kernel: a clause whose first step is saved, and a control that it catches.
SAMPLES = {
    "attention": ("output", "scores-without-rope"),
    "compress": ("entry", "rope-pairs-the-halves"),
    "gather": ("formats", "scales-read-beside-their-values"),
    "indexer": ("precision", "relu-after-the-weight"),
    "metadata": ("padding-requests", "native-unclamped"),
    "mhc": ("post", "comb-transposed"),
    "router": ("weights", "scales-before-the-sum"),
    "slots": ("indices", "table-row-of-the-token"),
    "store": ("values", "scale-a-step-too-large"),
    "topk": ("exact-set", "half-precision-keys"),
}


def batch(**changes):
    """Only row 37 has scores that fp16 cannot tell apart."""
    scores = torch.arange(1000.0).repeat(64, 1)
    scores[37] = 1 + scores[37] * 2**-20
    lengths = torch.full((32, 2), 1000)
    lengths[5, 1] = 700
    return {"scores": scores, "lengths": lengths, "k": 512, "layer": "7", **changes}


def test_64_rows_of_which_one_shows_a_fault_end_as_a_one_row_script(repo):
    repo.targets(TARGETS)
    torch.save(batch(), repo.path / "dump.pt")
    options = ("--dsv4-target=targets.py", "--dsv4-timeout=2", "-k", "not (hangs and replayed)")
    repo.run("--dsv4-tensors=dump.pt", *options)

    results = {name: r for (clause, name), r in repo.results().items() if clause == "topk.tensors"}
    assert (results["right"]["outcome"], results["right"]["cases"]) == ("pass", 1)
    assert results["other_k"]["detail"] == "does not take k 512"
    assert (results["hangs"]["kind"], results["hangs"]["case"]["kept"]) == ("hang", [11])
    assert (results["rounded"]["kind"], results["rounded"]["case"]["kept"]) == ("wrong", [37])
    repo.run(*shlex.split(results["rounded"]["again"])[3:]).assert_outcomes(failed=1)

    script = repo.path / results["rounded"]["script_file"]
    (repo.path / "dump.pt").unlink()
    assert torch.load(script.with_suffix(".pt"))["scores"].shape == (1, 1000)
    assert repo.pytester.runpython(script).ret == 1


def run(target, dump, clause="tensors"):
    subject = Subject(target, code_of(target), "cpu")
    dump_clauses_of(target.contract)[f"{target.contract}.{clause}"].body(Trial(dump, subject))


def saved(target, clause, folder):
    """The first step of some generated cases, as their caller would save it."""
    kernel, clause = find_kernel(target.contract), find_clause(f"{target.contract}.{clause}")
    for number, case in enumerate(searched(clause, Scope(target, "cpu", "ci"), seed=0)[:6]):
        buffers = Buffers(kernel, case, torch.device("cpu"))
        buffers.stage(0)
        for name, buffer in buffers.guarded.items():
            if isinstance(buffers.roles[name], Reads | Updates):
                buffer.publish()
        values = {name: value for name, value in buffers.inputs().items() if name != "device"}
        torch.save(values, path := folder / f"{number}.pt")
        contract, dump = dumps.identify("cpu", str(path), contract_names())
        assert contract == target.contract
        yield dump


def test_every_kernel_has_a_sample():
    assert [*SAMPLES] == [name for name in contract_names() if find_kernel(name)]


@pytest.mark.parametrize(
    "target", [t for t in discover(REFERENCES) if t.contract in SAMPLES], ids=lambda t: t.name
)
def test_a_reference_passes_a_saved_call_whole_replayed_and_cut(interpreter, tmp_path, target):
    for dump in itertools.islice(saved(target, "current-stream", tmp_path), 1, 4):
        run(target, dump)
        run(target, dump, "tensors-replayed")
        run(target, dataclasses.replace(dump, kept=(dump.count - 1,)))


def control(contract, name):
    wanted = (contract, f"controls/{name}")
    return next(each for each in discover(CONTROLS) if (each.contract, each.name) == wanted)


@pytest.mark.parametrize("contract", SAMPLES)
def test_a_control_fails_one(interpreter, tmp_path, contract):
    clause, name = SAMPLES[contract]
    target = control(contract, name)
    with pytest.raises(Violation):  # noqa: PT012
        for dump in saved(target, clause, tmp_path):
            run(target, dump)


def opened(tmp_path, values, chosen=None):
    torch.save(values, tmp_path / "dump.pt")
    dumps._opened.cache_clear()
    return dumps.identify("cpu", str(tmp_path / "dump.pt"), chosen or contract_names())[1]


def reference(name):
    return next(each for each in discover(REFERENCES) if each.name == f"reference/{name}")


def test_a_graph_that_froze_the_lengths_fails_the_replay(interpreter, tmp_path):
    target = next(
        t for t in discover(CONTROLS) if t.fault and t.fault.clause == "topk.graph-replay"
    )
    dump = opened(tmp_path, batch(scores=torch.arange(1000.0).repeat(2, 1), lengths=[1000, 5]))
    run(target, dump)
    with pytest.raises(Violation):
        run(target, dump, "tensors-replayed")


def test_a_large_cache_keeps_what_is_named_and_its_other_slots_may_hold_nan(interpreter, tmp_path):
    kv = torch.full((20000, 1, 512), torch.nan, dtype=torch.bfloat16)
    indices = torch.arange(128).view(1, 1, 1, 128) * 150
    kv[indices.flatten()] = torch.randn(128, 1, 512).bfloat16()
    q = torch.randn(1, 1, 16, 512).bfloat16()
    run(reference("attention"), opened(tmp_path, {"q": q, "kv": kv, "indices": indices}))

    cache = torch.zeros(1000, 64, 1, 584, dtype=torch.uint8)
    values = {"values": torch.randn(2, 512).bfloat16(), "slots": [63_999, -1], "cache": cache}
    dump = opened(tmp_path, values)
    assert dumps.expanded(find_kernel("store"), dump, None).pool.pages == 2
    run(reference("store"), dump)


def test_a_declared_limit_is_honoured(interpreter, tmp_path):
    target = reference("per-row")
    careful = dataclasses.replace(target.keywords, negative_lengths=False)
    dump = opened(tmp_path, batch(lengths=torch.arange(64) - 1))
    with pytest.raises(NotRun, match="a negative length"):
        run(dataclasses.replace(target, keywords=careful), dump)


def test_what_people_save(tmp_path):
    whole = batch()
    safetensors = pytest.importorskip("safetensors.torch")
    tensors = {"scores": whole["scores"].half(), "lengths": whole["lengths"]}
    safetensors.save_file(tensors, tmp_path / "a.safetensors", {"k": "512", "format": "pt"})
    safetensors.save_file({**tensors, "k": torch.tensor(512)}, tmp_path / "b.safetensors")
    torch.save(collections.OrderedDict(batch(k=None, out=torch.zeros(64, 512))), tmp_path / "c.pth")
    torch.save(batch(scores=whole["scores"].view(32, 2, 1000).requires_grad_()), tmp_path / "d")
    torch.save(whole, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    on_a_gpu = (tmp_path / "old.pt").read_bytes().replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3")
    assert b"cuda:3" in on_a_gpu
    (tmp_path / "gpu.pt").write_bytes(on_a_gpu)
    for path in map(str, tmp_path.iterdir()):
        assert dumps.identify("cpu", path, ["topk"]) == ("topk", Dump(path, 64))


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (batch(lengths=None), "a topk call needs the key 'lengths'; it has k, layer, scores"),
        (batch(lengths=torch.ones(63).int()), r"lengths must have 64 values, got the shape \[63\]"),
        (batch(scores=torch.ones(64)), r"scores must be \[rows, width\], got \[64\]"),
        (batch(lengths=torch.ones(64)), "lengths must be integers"),
        (batch(lengths=torch.full((64,), 2**40)), "must fit in 32 bits"),
        (
            batch(scores=torch.rand(64, 1000, dtype=torch.float64)),
            "scores must be float32, which cannot hold",
        ),
        (batch(k="many"), "k must be a whole number"),
        (batch(row_starts=torch.full((64,), 5)), "put a row outside scores"),
        (batch(scores=torch.ones(1).expand(2**20, 2**20)), "larger than the limit"),
        ({"a": 1}, r"its keys \(a\) fit no contract. attention: q, indices"),
        (torch.ones(3), "it holds a Tensor; save a dict"),
        (batch(k=Runs()), r"to load it would run \w+.mkdir|cannot unpickle"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, monkeypatch, values, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=f"tensor file .*dump.pt: .*({message})"):
        opened(tmp_path, values)
    assert os.listdir() == ["dump.pt"]  # noqa: PTH208


@pytest.mark.parametrize("name", ["dump.pt", "dump.safetensors"])
@pytest.mark.parametrize("size", [0, 3000])
def test_so_does_one_that_is_cut_short(tmp_path, name, size):
    opened(tmp_path, batch())
    (tmp_path / name).write_bytes((tmp_path / "dump.pt").read_bytes()[:size])
    with pytest.raises(BadInput, match=r"is cut short|needs safetensors"):
        dumps.identify("cpu", str(tmp_path / name), ["topk"])


def test_so_does_one_that_no_target_is_for(tmp_path):
    with pytest.raises(BadInput, match="holds a topk call, and no chosen target"):
        opened(tmp_path, batch(), chosen=["router"])


@pytest.mark.parametrize("needed", [{0}, {63}, {3, 40}, {1, 2, 50}, set(range(64))])
def test_cutting_down_ends_at_the_rows_that_matter(needed):
    smallest = Dump("", 64).smallest(lambda dump: needed <= {*dump.kept})
    assert {*(smallest.kept or range(64))} == needed
