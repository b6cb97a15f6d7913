import dataclasses
import json
from pathlib import Path

import pytest

from pytest_dsv4.contracts.fingerprints import fingerprint
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.cases import MAX_CASE_BYTES, read_case

STORED = Path(__file__).parent / "stored" / "case-format-1.json"


ON_AN_H100 = STORED.with_name("found-on-an-h100")


def changed(**changes):
    document = json.loads(STORED.read_text())
    for key, value in changes.items():
        (document if key in document else document["case"])[key] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_case_opens_whole_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "case.json"
    path.write_bytes(STORED.read_text().replace("\n", "\r\n").encode(encoding))
    saved = read_case(path)
    assert (saved.clause, saved.target) == ("topk.long-short-long", "controls/stale-ring")
    fields = json.loads(json.dumps(dataclasses.asdict(saved.case)))
    added = {"batch": 0, "next_n": 0, "litter": "zeros", "conditions": None}
    stored = json.loads(changed())["case"]
    added["steps"] = [[{**row, "exponent": 0} for row in step] for step in stored["steps"]]
    assert fields == {**stored, **added}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: changed()[:100], "cut short"),
        (lambda: b"", "not JSON"),
        (lambda: b"\xff\xfe\xfd", "not text"),
        (lambda: b"[" * 100000, "not JSON"),
        (lambda: b" " * (MAX_CASE_BYTES + 1), "larger than the limit of 1048576 bytes"),
        (lambda: b'{"format": 1, "results": []}', "not a case file"),
        (lambda: changed(format=5), "has format 5, and this release reads up to 4"),
        (lambda: changed(clause="top.exact-set"), "did you mean 'topk'"),
        (lambda: changed(case={}), "field 'k' is missing"),
        (lambda: changed(k="512"), "k must be a whole number"),
        (lambda: changed(stride=2**40), "rows x stride must be at most"),
        (lambda: changed(width=10), "a row ends past the width"),
        (lambda: changed(steps=[]), "there must be 1 to 8 steps"),
        (lambda: changed(steps=[[{"lenght": 1}]]), "did you mean 'length'"),
    ],
)
def test_a_bad_case_file_is_refused_with_the_cause(tmp_path, content, message):
    path = tmp_path / "case.json"
    path.write_bytes(content())
    with pytest.raises(BadInput, match=rf"^case file .*case\.json: .*{message}"):
        read_case(path)


@pytest.mark.parametrize("path", sorted(ON_AN_H100.iterdir()), ids=lambda path: path.stem)
def test_a_case_from_a_gpu_has_the_same_bits_on_a_cpu(path):
    """This also pins how a recipe expands, which stored cases rely on."""
    saved = read_case(path)
    assert fingerprint("cpu", saved.clause.partition(".")[0], saved.case) == saved.inputs


def test_a_violation_from_a_gpu_replays_on_a_cpu_and_an_edit_is_noticed(repo):
    (path,) = ON_AN_H100.glob("attention.*")
    result = repo.run(f"--dsv4-replay={path}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["the inputs are the same bits as on NVIDIA H100*"])

    repo.write("edited.json", path.read_text().replace('"seed": 0', '"seed": 1'))
    edited = repo.run("--dsv4-replay=edited.json", "--dsv4-target=reference/paged-attention")
    edited.assert_outcomes(passed=1)
    edited.stdout.fnmatch_lines(["the inputs are NOT the same as on NVIDIA H100*"])


@pytest.mark.parametrize(
    "path", sorted(STORED.parent.glob("format-2/*")), ids=lambda path: path.stem
)
def test_a_case_with_the_fields_of_format_2_keeps_its_bits(path):
    saved = read_case(path)
    assert fingerprint("cpu", saved.clause.partition(".")[0], saved.case) == saved.inputs
