"""The table of what each engine runs by default, against the release that it describes."""

import re
from pathlib import Path

import inventory
import pytest

from pytest_dsv4.core.clauses import clauses_of
from pytest_dsv4.core.contracts import contract_names
from pytest_dsv4.report.serving import engines, serving_of
from pytest_dsv4.report.storage import parse_toml

pytestmark = pytest.mark.release


def opened(release, engine):
    return release(f"{engine}-{serving_of(engine).release}")


def differences(folder, engine):
    """The rows whose caller no longer names them; then the kernels that are new, and gone."""
    rows = serving_of(engine).kernel
    watched = parse_toml((Path(__file__).parent / "watched" / f"{engine}.toml").read_text())
    callers = [(row.name, *caller.split(":")) for row in rows for caller in row.callers]
    names = {file: inventory.names_by_function(folder, file) for file in {c[1] for c in callers}}
    moved = {name for name, file, function in callers if name not in names[file].get(function, ())}
    found = {n for f in watched["files"] for n in inventory.kernels_in(folder, f, watched["homes"])}
    passed_over = {name for listed in watched["passed_over"].values() for name in listed}
    unlisted = found - {row.name for row in rows}
    return moved, unlisted - passed_over, passed_over - unlisted


@pytest.mark.parametrize("engine", engines())
def test_every_kernel_in_the_callers_files_is_accounted_for(release, engine):
    assert differences(opened(release, engine).folder / engine, engine) == (set(), set(), set())


@pytest.mark.parametrize(
    ("engine", "file"),
    [
        ("vllm", "vllm/models/deepseek_v4/nvidia/flashmla.py"),
        ("sglang", "sglang/srt/layers/attention/deepseek_v4_backend.py"),
    ],
)
def test_a_kernel_that_takes_anothers_place_is_noticed(release, engine, file, tmp_path):
    opened(release, engine).edited(tmp_path, (file, "flash_mla_sparse_fwd", "newer_prefill"))
    moved, new, _ = differences(tmp_path / "edited" / engine, engine)
    assert (moved, new) == ({"flash_mla_sparse_fwd"}, {"newer_prefill"})


@pytest.mark.parametrize("engine", engines())
def test_the_table_and_the_targets_agree_on_what_is_a_default(release, engine):
    described = opened(release, engine).script("describe_adapters.py", engine)
    listed = {name for row in serving_of(engine).kernel for name in row.targets}
    own = {name for name in listed if name.startswith(f"{engine}/")}
    defaults = {name for name, about in described.items() if "default" in about["serves"]}
    assert own <= defaults
    assert {name for name in defaults - own if not re.search(r"\+|/layer", name)} == set()  # chains


def test_each_caller_that_a_clause_names_exists(release):
    folders = [opened(release, engine).folder / engine for engine in engines()]
    files = (file for folder in folders for file in folder.rglob("*.py"))
    defined = {n for file in files for n in re.findall(rb"(?:def|class) (\w+)", file.read_bytes())}
    for contract in contract_names():
        for clause in clauses_of(contract).values():
            for caller in re.findall(r"`([\w.]+)`", clause.sent_by):
                assert {*caller.encode().split(b".")} <= defined, clause.id
