"""Known failures: the file, and what a run makes of it."""

import json
from pathlib import Path

import pytest

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.known import MAX_KNOWN_BYTES, read_known
from pytest_dsv4.report.known_writing import update_known
from pytest_dsv4.report.results import Result

STORED = Path(__file__).parent / "stored"
TEXT = (STORED / "known-format-1.toml").read_text(encoding="utf-8")
TARGET = """
    @dsv4.target("topk", k=512)
    def mine(scores, lengths, out):
        open("calls.txt", "a").write("x")
        fault = os.environ.get("FAULT", "")
        if lengths.min() < 0 and fault:
            while fault == "hang": pass
            if fault == "raise" or (fault == "both" and len(lengths) > 1): raise ValueError("no")
            return out.fill_(0)
        my_library.top_k(scores, lengths, out)
"""
CHECK = ("topk.negative-length", "mine")


@pytest.fixture
def run(repo, monkeypatch):
    repo.targets(TARGET)

    def with_fault(fault, *arguments):
        monkeypatch.setenv("FAULT", fault)
        return repo.check("negative-length or zero-length", "--dsv4-timeout=1", *arguments)

    return with_fault


def test_one_command_writes_the_file_and_only_that_failure_is_excused(repo, run):
    known = repo.path / "known.toml"
    run("wrong", "--dsv4-write-known=known.toml").assert_outcomes(passed=1, failed=1)
    text = known.read_text().replace('reason = "', '# See the tracker.\nreason = "ours: ')
    known.write_text(text)

    green = run("wrong", "--dsv4-known=known.toml", "--junitxml=junit.xml")
    green.assert_outcomes(passed=1, xfailed=1)
    green.stdout.fnmatch_lines(
        [" 1. known * on mine", "      ours: *", "topk.negative-length *known wrong"]
    )
    assert (green.ret, repo.results()[CHECK]["outcome"]) == (0, "known")
    assert 'type="pytest.xfail"' in (repo.path / "junit.xml").read_text()

    # On the pinned case, and then only on others.
    for fault in ("raise", "both"):
        other = run(fault, "--dsv4-known=known.toml", "--dsv4-profile=ci")
        other.stdout.fnmatch_lines(["*not the known failure, which shows as *: ours*"])
        assert (other.ret, repo.results()[CHECK]["kind"]) == (1, "exception")

    run("raise", "--dsv4-write-known=known.toml")
    assert "# See the tracker." in known.read_text()
    (entry,) = read_known(known).values()
    assert (entry.kinds, entry.reason[:5]) == (("exception",), "ours:")

    fixed = run("", "--dsv4-write-known=known.toml")
    fixed.stdout.fnmatch_lines(["the known failure of topk.negative-length on mine now passes*"])
    assert (fixed.ret, read_known(known)) == (1, {})


def test_a_written_reason_names_the_file_that_raised_and_not_its_folder(repo, run):
    run("raise", "--dsv4-write-known=known.toml")
    (entry,) = read_known(repo.path / "known.toml").values()
    assert entry.reason.startswith("ValueError: no (at targets.py:")


def test_a_clause_that_fails_in_two_ways_gets_both_kinds(repo, run):
    for status in (1, 1, 0):
        assert run("both", "--dsv4-write-known=known.toml", "--dsv4-profile=ci").ret == status
    (entry,) = read_known(repo.path / "known.toml").values()
    assert entry.kinds == ("wrong", "exception")


def test_a_known_hang_is_launched_only_if_asked(repo, run):
    run("hang", "--dsv4-write-known=known.toml", "--dsv4-shrink-time=0")
    (repo.path / "calls.txt").unlink()
    arguments = ("--dsv4-known=known.toml", "-k", "negative-length")

    quiet = run("hang", *arguments)
    quiet.stdout.fnmatch_lines([" 1. known * topk.negative-length on mine", "*, not launched"])
    assert (quiet.ret, (repo.path / "calls.txt").exists()) == (0, False)
    run("hang", *arguments, "--dsv4-known-hangs").assert_outcomes(xfailed=1)
    assert (repo.path / "calls.txt").read_text() == "x"


def entry(target, clause, more=""):
    case = "{k = 512, width = 9, stride = 9, max_seq_len = 9, steps = [[{length = -1}]]}"
    return f'[failures."{target}"."{clause}"]\nreason = "why"\ncase = {case}\n{more}\n'


def test_an_entry_that_names_nothing_fails_the_run_and_one_not_chosen_does_not(repo, run):
    unchosen = entry("reference/per-row", "topk.exact-set")
    found_on_a_gpu = entry("mine", "topk.negative-length", 'device = "cuda"')
    repo.write("known.toml", "format = 1\n" + unchosen + found_on_a_gpu)
    assert run("", "--dsv4-known=known.toml").ret == 0

    repo.write("known.toml", "format = 1\n" + entry("mien", CHECK[0]) + entry("mine", "topk.gone"))
    result = run("", "--dsv4-known=known.toml", "--junitxml=junit.xml")
    result.stdout.fnmatch_lines(
        [
            "FAILED: * on mien names nothing: unknown target 'mien' (did you mean 'mine'?)*",
            "FAILED: * on mine names nothing: unknown clause 'topk.gone'*",
        ]
    )
    assert result.ret == 1
    assert 'failures="1"' in (repo.path / "junit.xml").read_text()


CASE = {"rows": 1, "experts": 8, "top_k": 6, "steps": [{"palette": [{}]}]}
PAIRS = "rows = 1, experts = 8, top_k = 6, steps = [{palette = [{}]}]"
BODY = f'reason = "# mine" # why\ncase = {{{PAIRS}}}\n'
INLINE = f'{{reason = "# mine", case = {{{PAIRS}}}}}'
B = f'\n# about b\n[failures.b."router.ties"]\n{BODY}'
LAYOUTS = {
    "tables": f'[failures.a."router.ties"]\n{BODY}{B}',
    "out of order": f"[failures.a.router.ties]\n{BODY}{B}[failures.a.router.bias]\n{BODY}",
    "case as a table": f'[failures.a."router.ties"]\nreason = "# mine"\n'
    f'[failures.a."router.ties".case]\n{PAIRS.replace(", ", chr(10))}\n{B}',
    "inline": f"# about b\nfailures = {{a.router.ties = {INLINE}, b.router.ties = {INLINE}}}",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("clause", "stale"), [("ties", True), ("ties", False), ("weights", False)])
def test_writing_changes_one_entry_and_loses_nothing_else(tmp_path, layout, clause, stale):
    path, key = tmp_path / "known.toml", ("a", f"router.{clause}")
    path.write_text("format = 1\n" + LAYOUTS[layout])
    before = read_known(path)
    result = Result(*key, "required", "", "pass", "cpu", "", stale=stale, case_origin="known")
    if not stale:
        result.outcome, result.kind, result.case = "violation", "crash", {**CASE, "rows": 2}
    update_known(path, [result])

    after = read_known(path)
    changed = after.pop(key, None)
    assert after == {other: entry for other, entry in before.items() if other != key}
    if not stale:
        reason = "# mine" if key in before else "crash"
        assert (changed.reason, changed.kinds, changed.case.rows) == (reason, ("crash",), 2)
    assert (changed is None) == stale
    assert ("# about b\n" if layout == "inline" else B) in path.read_text()


@pytest.mark.parametrize(
    ("device", "listed", "kinds", "symptoms"),
    [
        ("cuda", 'symptom = "IndexError"', ("exception", "crash"), ("IndexError", "crash")),
        ("cuda", "", ("exception", "crash"), ()),
        ("cpu", 'symptom = "IndexError"', ("crash",), ("crash",)),
    ],
)
def test_only_an_entrys_own_device_replaces_its_kind(tmp_path, device, listed, kinds, symptoms):
    path, key = tmp_path / "known.toml", ("a", "router.ties")
    seen_on_a_cpu = f'kind = "exception"\ndevice = "cpu"\n{listed}\n'
    path.write_text(f'format = 4\n[failures.a."router.ties"]\n{BODY}{seen_on_a_cpu}')
    crash = {"kind": "crash", "case": CASE, "case_origin": "known"}
    update_known(path, [Result(*key, "required", "", "violation", device, "", **crash)])

    written = read_known(path)[key]
    assert (written.kinds, written.symptoms, written.device) == (kinds, symptoms, "cpu")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode("cp1252"),
        TEXT.replace('"topk.close-scores"', "topk.close-scores").rstrip().encode(),
    ],
    ids=["plain", "Windows", "UTF-16", "code page", "no quotes"],
)
def test_a_stored_file_opens_whole_however_it_was_saved(tmp_path, saved):
    (tmp_path / "known.toml").write_bytes(saved)
    (tmp_path / "case-format-1.json").write_bytes((STORED / "case-format-1.json").read_bytes())
    close, ring = read_known(tmp_path / "known.toml").values()
    assert (close.reason, close.kinds, close.device) == ("a naïve buffer", ("wrong",), "cuda")
    assert close.case.describe().endswith("513 scores one ulp apart from 1.0 up, 0 above them")
    assert (ring.kinds, ring.device, ring.case.k) == (("wrong",), None, 1024)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "", "empty or cut short"),
        (lambda: TEXT[: TEXT.index("steps")], "not TOML, or is cut short"),
        (lambda: TEXT[: TEXT.index("case =")], "on vllm/cooperative: key 'case' is missing"),
        (lambda: "#" * (MAX_KNOWN_BYTES + 1), "larger than the limit of 1048576 bytes"),
        (lambda: TEXT.replace("format = 1", "format = 5"), "has format 5, and this release"),
        (lambda: TEXT.replace("kind =", "knid ="), "did you mean 'kind'"),
        (lambda: TEXT.replace("kind =", "symptom = []\nkind ="), "its symptom is empty"),
        (lambda: TEXT.replace("kind =", "symptom = 3\nkind ="), "symptom must be a string"),
        (lambda: TEXT.replace('"wrong"', '"bad"'), "valid: wrong, unstable"),
        (lambda: TEXT.replace('"wrong"', "\u201cwrong\u201d"), "curly quotes"),
        (lambda: TEXT.replace("k = 512", "k = 0"), "k must be 1 to"),
        (lambda: TEXT.replace("[failures.", "[failure."), "did you mean 'failures'"),
        (lambda: "format = 1\n[[failures]]", "each entry is a table such as"),
        (lambda: "format = 1\nx = " + "[" * 500000, "not TOML"),
        (lambda: "format = 1\n" + "a." * 400000 + "a = 1", "too many parts"),
        (lambda: TEXT.replace('"case-format-1.json"', json.dumps(__file__)), "is not JSON"),
        (lambda: TEXT.replace('"case-format-1.json"', '"/dev/zero"'), "not a regular file"),
    ],
)
def test_a_bad_file_is_refused_at_once_with_the_cause(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text(), encoding="utf-8")
    with pytest.raises(BadInput, match=rf"^known-failures file .*known\.toml: .*{message}"):
        read_known(tmp_path / "known.toml")
