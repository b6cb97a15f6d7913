"""The built-in targets keep their names, and each one's glue is whole in a script."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

SURFACE = json.loads((Path(__file__).parents[1] / "stored/748ef7c/surface.json").read_text())


@pytest.mark.parametrize(
    "name", ["vllm-0.28.0", "vllm-0.35.0", "sglang-1.0.1", "flashinfer-0.6.18", "flashinfer-0.7.8"]
)
def test_names_and_glue(release, name):
    engine = name.partition("-")[0]
    described = release(name).script("describe_adapters.py", engine)
    assert set(SURFACE["engines"][engine]) <= described.keys()
    assert {
        name: about["undefined"] for name, about in described.items() if about["undefined"]
    } == {}
    assert [name for name, about in described.items() if None in about["serves"]] == []
