"""The built-in controls, beyond each being caught, which `--dsv4-controls` shows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_dsv4.contracts.mutants import fresh_copy
from pytest_dsv4.contracts.topk import reference
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.contracts import CONTROLS, contract_names
from pytest_dsv4.harness.process.loading import discover

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("contract", contract_names())
def test_every_clause_has_a_control_and_a_legal_variant(contract):
    targets = [t for t in discover(CONTROLS) if t.contract == contract]
    clauses = clauses_of(contract)
    assert {target.fault.clause for target in targets if target.fault} == clauses.keys()
    for clause in clauses.values():
        scopes = [Scope(target, "cuda", "soak") for target in targets if not target.fault]
        assert any(clause.obstacle(scope) is None for scope in scopes), clause.id


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("control", "kind"), [("hangs", "hang"), ("wild-read", "crash")])
def test_a_hang_or_an_illegal_access_is_shrunk_and_the_run_goes_on(repo, control, kind, device):
    target = f"--dsv4-target=controls/negative-length-{control}"
    clauses = "topk.negative-length or past-stride or reused-buffers"
    repo.run(target, "-k", clauses, f"--dsv4-device={device}", "--dsv4-shrink-time=30")

    first, *later = repo.report()["results"]
    assert (first["kind"], first["case_origin"], first["repeats"]) == (kind, "shrunk", True)
    assert [row["length"] for row in first["case"]["steps"][0]] == [-1]
    assert [result["outcome"] for result in later] == ["pass", "pass"]


@pytest.mark.gpu
def test_five_lines_are_enough_on_a_gpu(repo):
    repo.write("my_library.py", "from pytest_dsv4.contracts.topk.reference import select_per_row")
    repo.targets(
        """
        @dsv4.target("topk", k=(512, 1024), devices=("cuda",))
        def my_topk(scores, lengths, out):
            my_library.select_per_row(scores, lengths, out, scores.shape[1])
        """
    )
    assert repo.run("--dsv4-target=targets.py", "--dsv4-device=auto").ret == 0
    replay = repo.results()["topk.graph-replay", "my_topk"]
    assert (replay["outcome"], replay["device"], replay["simulated"]) == ("pass", "cuda", [])


def test_a_step_that_was_renamed_is_noticed():
    with pytest.raises(AttributeError, match="no_such_step"):
        fresh_copy(reference, {"no_such_step": None})


def test_each_control_compiles_for_sm90_to_a_binary_of_its_own():
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    script = Path(__file__).with_name("compile_for_sm90.py")
    hashes = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    # Its fault is in the launcher.
    assert hashes.pop("controls/dirty-workspace") == hashes["reference/persistent"]
    # The same fault, under other declarations.
    assert hashes.pop("controls/trusts-its-runner") == hashes["controls/varlen-unclamped"]
    assert hashes.pop("variants/bias-first") == hashes["controls/bias-before-the-wait"]
    assert (
        hashes.pop("variants/router-highest-ties") == hashes["controls/router-ties-against-claim"]
    )
    assert {
        "controls/stale-ring",
        "controls/skips-the-wait",
        "controls/uniform-unclamped",
    } <= hashes.keys()
    assert len(set(hashes.values())) == len(hashes)
