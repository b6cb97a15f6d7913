"""What was written against 748ef7c, or by it, still works. `stored/748ef7c` is its own output."""

import importlib
import json
from pathlib import Path

import pytest

from pytest_dsv4.contracts.fingerprints import fingerprint
from pytest_dsv4.core.clauses import clauses_of
from pytest_dsv4.core.contracts import CONTROLS, REFERENCES, find_contract
from pytest_dsv4.core.validation import loosen
from pytest_dsv4.harness.process.loading import discover
from pytest_dsv4.report.cases import case_for, read_case
from pytest_dsv4.report.known import read_known
from pytest_dsv4.report.reports import read_report

STORED = Path(__file__).parent / "stored" / "748ef7c"
SURFACE = json.loads((STORED / "surface.json").read_text())


@pytest.mark.parametrize("name", SURFACE["contracts"])
def test_a_contract_keeps_its_clauses_inputs_and_keywords(name):
    then, contract = SURFACE["contracts"][name], find_contract(name)
    assert set(then["clauses"]) <= clauses_of(name).keys()
    for what in ("inputs", "fixed_inputs", "features"):
        assert set(then[what]) <= set(getattr(contract, what))
    defaults = loosen(contract.keywords())
    assert {keyword: defaults[keyword] for keyword in then["keywords"]} == then["keywords"]


def test_the_built_in_targets_keep_their_names():
    now = {f"{t.contract} {t.name}" for source in (REFERENCES, CONTROLS) for t in discover(source)}
    assert set(SURFACE["targets"]) <= now


@pytest.mark.parametrize("module", SURFACE["exports"])
def test_the_exported_names_stay(module):
    names = vars(importlib.import_module(module))
    assert set(SURFACE["exports"][module]) <= names.keys() & set(names["__all__"])


def test_the_options_ini_keys_markers_and_fixtures_stay(pytester):
    arguments = ("--help", "--markers", "--fixtures")
    runs = (pytester.runpytest_subprocess("-p", "pytest_dsv4", "-k", "none", a) for a in arguments)
    words = " ".join(run.stdout.str() for run in runs).replace("=", " ").replace(":", " ").split()
    assert set(SURFACE["words"]) <= set(words)


def test_a_case_of_every_clause_keeps_its_bits():
    for line in (STORED / "digests.jsonl").read_text().splitlines():
        clause, digest, case = json.loads(line)
        contract = clause.partition(".")[0]
        assert fingerprint("cpu", contract, case_for(clause, case)) == digest, clause


def test_its_report_known_failures_and_case_files_open_and_agree():
    document = json.loads((STORED / "report.json").read_text())
    results, known = read_report(STORED).results, read_known(STORED / "known.toml")
    saved = {(case.target, case.clause): case for case in map(read_case, STORED.glob("cases/*"))}

    assert {result.contract for result in results} == SURFACE["contracts"].keys()
    for result, then in zip(results, document["results"], strict=True):
        assert {name: loosen(getattr(result, name)) for name in then} == then
        entry, file = known[result.target, result.clause], saved[result.target, result.clause]
        assert entry.case == file.case == case_for(result.clause, result.case)
        assert fingerprint("cpu", result.contract, file.case) == file.inputs == result.inputs
