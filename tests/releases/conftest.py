"""Runs the suite on released engines.

$DSV4_RELEASES holds one folder for each, such as `vllm-0.28.0`, and optionally `deps` for what
they import. A release that is not there is skipped; tox fetches those that a CPU can run.
$DSV4_PROFILE replaces the default profile.
"""

import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from pytest_dsv4.contracts.buffers import Buffers
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.validation import build, loosen

HERE = Path(__file__).parent


def tensors_of(contract, case):
    """A case's fields, with each step's recipes replaced by the tensors that they stand for."""
    kernel = find_kernel(contract)
    built = build(kernel.case, case)
    case = loosen(built)  # with the fields that it left to their defaults
    if contract == "metadata":  # its steps are plain lengths already
        return case
    buffers, steps = Buffers(kernel, built, torch.device("cpu")), []
    for step in range(len(case["steps"])):
        buffers.stage(step)
        steps.append({name: buffer.staged.clone() for name, buffer in buffers.guarded.items()})
    return {**case, "recipes": case["steps"], "steps": steps}


class Release:
    def __init__(self, name, reports):
        root = Path(os.environ.get("DSV4_RELEASES", "")).resolve()
        if not (root / name).is_dir():
            pytest.skip(f"{name} is not under $DSV4_RELEASES")
        self.name, self.reports, self.folder = name, reports, root / name
        path = [root / name, root / "deps", HERE / "site", os.environ.get("PYTHONPATH")]
        self.environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        }
        del self.environment["TRITON_INTERPRET"]

    def edited(self, folder, *edits):
        """A copy of the release, of links but for the edits: a file, and `old` becomes `new`."""
        shutil.copytree(self.folder, copied := folder / "edited", copy_function=os.symlink)
        for file, old, new in edits:
            text = (copied / file).read_text()
            assert old in text, f"{file} has changed"
            (copied / file).unlink()
            (copied / file).write_text(text.replace(old, new))
        edited, path = copy.copy(self), self.environment["PYTHONPATH"]
        edited.environment = {**self.environment, "PYTHONDONTWRITEBYTECODE": "1"}
        edited.environment["PYTHONPATH"] = path.replace(str(self.folder), str(copied), 1)
        return edited

    def verdicts(self, device, *arguments):
        """Results, of which none may be an error."""
        results = self.results(device, *arguments)
        assert [r["detail"] for r in results.values() if r["outcome"] == "error"] == []
        return results

    def results(self, device, *arguments):
        """By target and clause, from generated cases alone."""
        command = [sys.executable, "-m", "pytest", "-p", "pytest_dsv4", "-p", "no:cacheprovider"]
        command += ["--dsv4-only", "--dsv4-no-pinned", "--dsv4-seed=0", "--dsv4-shrink-time=3"]
        command += [f"--dsv4-profile={os.environ.get('DSV4_PROFILE', 'ci')}"]
        command += [f"--dsv4-device={device}", f"--dsv4-report={self.reports}", *arguments]
        self.reports.mkdir(parents=True, exist_ok=True)
        (self.reports / "report.json").unlink(missing_ok=True)
        with (self.reports / "output.txt").open("w") as output:
            subprocess.run(command, env=self.environment, stdout=output, stderr=output, check=False)
        assert (self.reports / "report.json").exists(), (self.reports / "output.txt").read_text()
        results = json.loads((self.reports / "report.json").read_text())["results"]
        return {(result["target"], result["clause"]): result for result in results}

    def unconfirmed(self, results):
        """The violations that a script, given only the failing tensors, does not find too."""
        cases = defaultdict(dict)
        for (target, clause), result in results.items():
            if result["outcome"] == "violation":
                cases[target][clause] = result["case"]
        opinions = {target: self.opinions(target, own) for target, own in cases.items()}
        return [(t, clause) for t, own in opinions.items() for clause in own if not own[clause]]

    def opinions(self, target, cases):
        """What a script finds wrong on the tensors of each clause's case, or None."""
        opinions, pending = {}, {}
        with tempfile.TemporaryDirectory() as folder:
            for clause, case in cases.items():
                pending[clause] = Path(folder, f"{clause}.pt")
                contract = clause.partition(".")[0]
                torch.save(tensors_of(contract, case), pending[clause])
            while files := [file for clause, file in pending.items() if clause not in opinions]:
                opinions.update(self.script(f"confirm_{contract}.py", target, *files))
        self.reports.mkdir(parents=True, exist_ok=True)
        (self.reports / "confirmed.json").write_text(json.dumps(opinions, indent=1))
        return opinions

    def script(self, name, *arguments):
        """The last line that one of the scripts here prints, as JSON."""
        command = [sys.executable, HERE / name, *arguments]
        return json.loads(subprocess.check_output(command, env=self.environment).splitlines()[-1])


@pytest.fixture
def release(request, tmp_path):
    """Opens a release by name. Reports go to $DSV4_REPORTS, if that is set."""
    folder = Path(os.environ.get("DSV4_REPORTS", tmp_path))
    label = request.node.name.removeprefix("test_").translate(str.maketrans("[/", "--", "]"))
    return lambda name: Release(name, folder / label)
