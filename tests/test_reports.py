"""The reports: what they say, that text stays text, and comparing them."""

import ast
import json
import shlex
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_dsv4.__main__ import main
from pytest_dsv4.report.reports import read_report

STORED = Path(__file__).parent / "stored" / "report-format-1.json"
NAME = "a|b\\|`<img src=x onerror=alert(1)>'\"$(touch pwned) [x](y) **z** @you"
TEXT = "</pre><script>alert(1)</script>"
TEXT += "\n```\n# ---- file: x\n'''\r\x1b[2J\x00\ud800\nopen('pwned', 'w')"
HOSTILE = f"""
    @dsv4.target("topk", k=512, name={NAME!r}, version={TEXT!r}, simulated={TEXT!r})
    def hostile(out):
        print({TEXT!a}.encode(errors="replace").decode())
        raise ValueError({TEXT!r})
"""


def tags(text):
    found = set()

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            found.update((tag, *(name for name, _ in attributes)))

    Parser().feed(text)
    return found


def test_hostile_text_stays_text_everywhere(repo):
    repo.targets(HOSTILE)
    run = repo.check("zero-length", "--junitxml=junit.xml", "--dsv4-write-known=known.toml")
    (result,) = repo.report()["results"]
    assert (result["target"], result["kind"]) == (NAME, "exception")
    assert "\x1b[2J" not in run.stdout.str()

    page = (repo.path / "report/report.html").read_text()
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    rendered = markdown.render((repo.path / "report/report.md").read_text())
    assert not (tags(page) | tags(rendered)) & {"script", "img", "onerror", "src"}
    assert not tags(rendered) & {"a", "em"}
    assert rendered.count("<pre>") == rendered.count("<h1>") == 1
    assert "&lt;img src=x onerror=alert(1)&gt;" in page
    assert "onerror=alert(1)&gt;'&quot;$(touch pwned) [x](y) **z** @you</code></th>" in rendered

    case = ElementTree.parse(repo.path / "junit.xml").find(".//testcase")
    verdict = {each.get("name"): each.get("value") for each in case.iter("property")}
    assert (verdict["dsv4_outcome"], verdict["dsv4_kind"]) == ("violation", "exception")

    script = repo.path / result["script_file"]
    assert "'pwned', 'w')" not in {ast.unparse(s)[5:] for s in ast.parse(script.read_text()).body}
    assert repo.pytester.runpython(script).ret == 1
    repo.run(*shlex.split(result["again"])[3:]).assert_outcomes(failed=1)
    repo.check("zero-length", "--dsv4-known=known.toml").assert_outcomes(xfailed=1)
    assert not (repo.path / "pwned").exists()


def test_each_contracts_violation_has_a_picture_and_the_page_needs_nothing_else(repo):
    checks = {
        "half-precision-keys": "topk.close-scores",
        "negative-length-wild-read": "topk.negative-length",
        "native-unclamped": "metadata.padding-requests",
        "naive-softplus": "router.low-logits",
        "drops-one-key-in-512": "attention.every-key",
        "always-waits": "launch.before-sm90",
    }
    ids = [f"dsv4/test_{c.partition('.')[0]}.py::{c}[controls/{n}]" for n, c in checks.items()]
    repo.run(*(f"--dsv4-target=controls/{name}" for name in checks), "--dsv4-shrink-time=0", *ids)

    page = (repo.path / "report/report.html").read_text()
    findings = page.split("<article")[1:]
    assert len(findings) == len(checks)
    assert all('class="plot"' in finding or 'class="cell' in finding for finding in findings)
    assert sum('<path class="wrong"' in finding for finding in findings) == 4
    assert not tags(page) & {"script", "link", "src"}
    text = (repo.path / "report/report.md").read_text()
    assert all(f"| {row} |" in text for row in ("Hardware", "Versions", "Command"))
    assert "| `topk.negative-length` | hardened |  | **CRASH** |" in text


def test_a_stored_report_opens_whole():
    stored = json.loads(STORED.read_text())
    added = {"symptom": None, "other_symptoms": [], "entry_symptoms": [], "idle": False}
    added |= {"serves": None, "failure_rate": None, "search_seconds": 0, "exhausted": False}
    added |= {"known_in": None, "known_cause": None}
    results = [{**added, **result} for result in stored["results"]]
    assert read_report(STORED).document() == {**stored, "results": results}


@pytest.fixture
def after(tmp_path):
    document = json.loads(STORED.read_text())
    document["results"][0].update(outcome="pass", kind=None, a_later_key=1)
    (tmp_path / "report.json").write_text(json.dumps(document))
    return tmp_path


def test_compare_shows_what_changed_and_merges(after, tmp_path_factory, capsys):
    out = tmp_path_factory.mktemp("merged")
    assert main(["compare", f"before={STORED}", f"after={after}", f"--out={out}"]) == 0

    head, row = capsys.readouterr().out.splitlines()[-2:]
    assert (head.split()[2:], row.split()[2:4]) == (["before", "after"], ["WRONG", "pass"])
    merged = read_report(out)
    assert (list(merged.runs), len(merged.results)) == (["before", "after"], 4)
    assert "## Differences" in (out / "report.md").read_text()
    assert main(["compare", str(out), f"again={after}", "--all"]) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: text.replace('"format": 1', '"format": 9'), "has format 9"),
        (lambda text: text.replace('"pass"', '"<b>"'), "result 0: unknown value of outcome"),
        (lambda text: text, "would overwrite one of the reports"),
    ],
)
def test_compare_refuses_with_the_cause_and_loses_nothing(after, capsys, change, message):
    text = change((after / "report.json").read_text())
    (after / "report.json").write_text(text)
    assert main(["compare", str(after), str(STORED), f"--out={after}"]) == 2
    assert message in capsys.readouterr().err
    assert (after / "report.json").read_text() == text
