"""The metadata oracle on known inputs, and what must hold of every generated case."""

import pytest
from generating import all_cases

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.metadata.limits import limits_of
from pytest_dsv4.contracts.metadata.strategies import example
from pytest_dsv4.contracts.pipeline.cases import contexts_of
from pytest_dsv4.core.contracts import find_contract
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import BadInput


@pytest.mark.parametrize(
    ("case", "contexts"),
    [
        (example(2, ([5, 9, 7, 0], [2, 2, 2, 0], 8)), [4, 5, 8, 9, 6, 7, 0, 0]),
        (example(2, ([0, 5], [2, 2], 4)), [0, 0, 4, 5]),
        (example(4, ([1], [4], 4)), [0, 0, 0, 1]),
        (example(4, ([9], [4], 4), ratio=4), [1, 1, 2, 2]),
        (example(3, ([10, 20], [3, 1], 4), cpu_queries=(2, 2)), [8, 9, 10, 20]),
    ],
)
def test_the_oracle(case, contexts):
    assert contexts_of(case) == [contexts]


def ragged(**keywords):
    def produce(query_start_loc, block_table, compress_ratio): ...

    return dsv4.target("metadata", **keywords)(produce)


def plain(**keywords):
    return dsv4.target("metadata", **keywords)(lambda seq_lens: None)


def consumer(**keywords):
    return dsv4.target("topk", **keywords)(lambda out, page_table, page_size: None)


CLAIMS = {"device_query_lengths": True, "varlen_graphs": True}
TARGETS = {
    "everything": ragged(**CLAIMS),
    "plain": plain(),
    "no drafts": ragged(next_n=1, requires="block_table", max_context=1024),
    "one draft": ragged(next_n=2, compress_ratios=4, **CLAIMS),
    "pads with one": ragged(pad_length=1, token_padding=False, short_lengths=False, **CLAIMS),
    "pads whole requests": ragged(bucket_padding=False, device_query_lengths=True),
    "no padding": plain(
        pad_length=None, token_padding=False, idle_batches=False, short_lengths=False
    ),
    "pipeline": dsv4.pipeline(
        ragged(), consumer(max_rows=9, requires="page_table", max_width=4096)
    ),
    "deep pipeline": dsv4.pipeline(plain(next_n=8, pad_length=1), consumer(alignment=16)),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits_and_test_what_their_clause_says(name, device):
    target = declaration(TARGETS[name])
    for clause, case in all_cases(target, device, 25):
        assert find_contract(target.contract).refusal(case, target) is None, (clause.id, case)
        if clause.id == "metadata.device-query-lengths":
            assert case.steps[0].on_host != case.steps[0].queries
        elif clause.id == "metadata.varlen-graphs":
            captured, *replayed = case.steps
            assert len(set(captured.queries)) == len({batch.shape for batch in case.steps}) == 1
            assert all(len(set(batch.queries) - {0}) > 1 for batch in replayed), case
        elif clause.id == "metadata.ragged-batches":
            assert len(set(case.steps[0].queries)) > 1, case
        elif clause.id == "metadata.padding-requests":
            assert case.steps[0].lengths[-1] == limits_of(target).pad_length


def test_a_target_that_pads_whole_requests_gets_those_and_no_bucket():
    target, refusal = declaration(TARGETS["pads whole requests"]), find_contract("metadata").refusal
    assert refusal(example(3, ([5, 0], [3, 0], 6)), target) is None
    assert refusal(example(3, ([5, 6], [3, 1], 4)), target) is None
    assert "padding to a bucket" in refusal(example(3, ([5], [3], 6)), target)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: plain(pad_length=2), "pad_length must be 0, 1 or None"),
        (lambda: plain(token_padding=False), "pad_length must be 1 or None"),
        (lambda: ragged(ragged=False, varlen_graphs=True), "is about ragged batches"),
        (lambda: ragged(bucket_padding=False, varlen_graphs=True), "is about buckets"),
        (lambda: ragged(next_n=1, device_query_lengths=True), "needs a next_n above 1"),
        (lambda: dsv4.pipeline(consumer(), plain()), "in order: metadata, topk"),
        (lambda: dsv4.pipeline(plain(devices="cpu"), consumer(devices="cuda")), "share a device"),
        (lambda: dsv4.target("pipeline")(lambda: None), "declared with dsv4.pipeline"),
    ],
)
def test_a_contradictory_declaration_is_refused(declare, message):
    with pytest.raises(BadInput, match=message):
        declare()


UNCLAMPED = """
    @dsv4.target("metadata")
    def producer(seq_lens, next_n):
        return (seq_lens[:, None] + torch.arange(1 - next_n, 1)){}

    @dsv4.target("topk")
    def consumer(scores, lengths, out):
        from pytest_dsv4.contracts.topk.reference import select_per_row
        {}
        select_per_row(scores, lengths, out, scores.shape[1])

    step = dsv4.pipeline(producer, consumer)
"""


@pytest.mark.parametrize(
    ("clamp", "fault", "blamed", "kind"),
    [
        ("", "", "producer", "wrong"),
        (".clamp(min=0)", "os.abort()", "consumer", "crash"),
    ],
)
def test_a_pipelines_verdict_names_its_stage_and_replays(repo, clamp, fault, blamed, kind):
    repo.targets(UNCLAMPED.format(clamp, fault))
    result = repo.check("padded-replay", "--dsv4-shrink-time=1")
    result.stdout.fnmatch_lines([f"pipeline.padded-replay * by {blamed}, in producer+consumer *"])
    (first,) = repo.report()["results"]
    repo.run(f"--dsv4-replay={first['case_file']}", "--dsv4-target=targets.py")
    (again,) = repo.report()["results"]
    assert (again["blamed"], again["kind"], again["case"]) == (blamed, kind, first["case"])


def test_a_result_of_the_wrong_type_is_the_adapters_error(repo):
    repo.targets("forgot = dsv4.target('metadata', name='t')(lambda seq_lens: None)")
    repo.check("context-lengths")
    (result,) = repo.report()["results"]
    assert result["outcome"] == "error"
    assert "this one returned NoneType" in result["detail"]
