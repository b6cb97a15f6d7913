"""The generated pages are current, and the docs point at things that exist."""

import dataclasses
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from docgen import verdicts
from docgen.pages import DOCS, generated
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.known import read_known
from pytest_dsv4.report.reports import Report
from pytest_dsv4.report.results import Result

ROOT = DOCS.parent
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def test_the_generated_pages_have_not_drifted():
    on_disk = {str(p.relative_to(DOCS)): p.read_text(encoding="utf-8") for p in PAGES[1:]}
    marked = {name: text for name, text in on_disk.items() if text.startswith("<!-- Written by")}
    assert marked == generated(), "run scripts/tox -e docs"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text(encoding="utf-8"))
    links = [t.attrs["href"] for b in blocks for t in b.children or () if t.type == "link_open"]
    for link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_option_is_in_the_manual(pytester):
    usage = pytester.runpytest_subprocess("-p", "pytest_dsv4", "--help").stdout.str()
    names = set(re.findall(r"(?m)^  (--dsv4-[a-z-]+|dsv4_[a-z_]+)", usage))
    text = (DOCS / "options.md").read_text(encoding="utf-8")
    assert len(names) > 20
    assert [name for name in names if f"`{name}" not in text] == []


def violations(rows):
    return {
        (row.target, clause, kind)
        for row in rows
        for clause, kind in {**row.broken, **(row.hardened or {})}.items()
    }


@pytest.mark.parametrize("path", sorted(ROOT.glob("releases/known/*.toml")), ids=lambda p: p.stem)
def test_a_shipped_known_file_holds_the_violations_in_the_table_and_no_other(path):
    rows = [row for row in verdicts.read_rows() if row.release == path.stem.replace("-", " ", 1)]
    known = {(*key, kind) for key, entry in read_known(path).items() for kind in entry.kinds}
    assert {row.hardware.endswith("CPU") for row in rows} == {True, False}
    # The table has the first kind seen, and an access out of bounds shows in several ways.
    out_of_range = ("topk.negative-length", "topk.length-past-stride", "topk.length-past-bound")
    out_of_range += ("gather.huge-workspace", "gather.unsigned-offsets")
    out_of_range += ("slots.past-the-table", "slots.stale-requests")
    other_symptoms = {
        (target, clause, kind)
        for target, clause, _ in violations(rows)
        if clause in out_of_range
        for kind in ("wrong", "crash", "stray-write")
    }
    assert violations(rows) <= known <= violations(rows) | other_symptoms


def result(clause, level, outcome, kind=None):
    about = {"kind": kind, "cases": 5, "version": "vllm 9.0"}
    return Result("vllm/torch", clause, level, "", outcome, "cpu", "x86_64 CPU", **about)


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "DIGEST", Path(tmp_path, "verdicts.json"))
    verdicts.DIGEST.write_text("[]")


def test_the_table_tells_a_broken_promise_from_unpromised_input_and_from_no_check(digest):
    def last_row(*results):
        verdicts.record([Report({"": {"profile": "ci"}}, list(results))])
        assert len(verdicts.read_rows()) == 1
        return verdicts.pages()["verdicts.md"].splitlines()[-1]

    broken = result("topk.exact-set", "required", "violation", "wrong")
    hardened = result("topk.nan-scores", "hardened", "known", "crash")
    skipped = dataclasses.replace(hardened, outcome="not-run", kind=None)
    assert last_row(broken, hardened).endswith(
        "2, 10 | `topk.exact-set` | `topk.nan-scores` (crash) |"
    )
    assert last_row(broken, skipped).endswith("1, 5 | `topk.exact-set` | not checked |")


@pytest.mark.parametrize(("outcome", "partial"), [("error", None), ("pass", "interrupted")])
def test_a_report_that_is_not_whole_adds_no_verdict(digest, outcome, partial):
    environment = {"profile": "ci", "partial": partial}
    with pytest.raises(BadInput, match=r"has an error|is partial"):
        verdicts.record([Report({"": environment}, [result("topk.plateaus", "required", outcome)])])
    assert verdicts.read_rows() == []
