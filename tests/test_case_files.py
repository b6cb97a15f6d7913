import dataclasses
import json
from pathlib import Path

import pytest

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.cases import MAX_CASE_BYTES, read_case

STORED = Path(__file__).parent / "stored" / "case-format-1.json"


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
    assert json.loads(json.dumps(dataclasses.asdict(saved.case))) == json.loads(changed())["case"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: changed()[:100], "cut short"),
        (lambda: b"", "not JSON"),
        (lambda: b"\xff\xfe\xfd", "not text"),
        (lambda: b"[" * 100000, "not JSON"),
        (lambda: b" " * (MAX_CASE_BYTES + 1), "larger than the limit of 1048576 bytes"),
        (lambda: b'{"format": 1, "results": []}', "not a case file"),
        (lambda: changed(format=2), "has format 2, and this release reads up to 1"),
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
