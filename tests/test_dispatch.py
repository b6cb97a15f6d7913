"""The stubs, the fixture that installs them, and the reference reader."""

import functools
import importlib
import importlib.metadata
import importlib.util
import shutil
import sys
from typing import get_args

import numpy as np
import pytest

from pytest_dsv4.contracts.dispatch import behaviour, reference
from pytest_dsv4.contracts.dispatch.cases import Shape
from pytest_dsv4.contracts.dispatch.oracle import BROKEN, REAL
from pytest_dsv4.contracts.dispatch.stubs import flashinfer_from, folder_of, shapes
from pytest_dsv4.core.errors import BadInput


def stub(shape):
    return flashinfer_from(folder_of(shape))


def test_every_stub_is_a_shape_that_the_oracle_knows():
    assert set(shapes()) == set(get_args(Shape)) - {"installed"} == {*REAL, *BROKEN}


@pytest.mark.parametrize("shape", shapes())
def test_the_oracle_agrees_with_the_stubs_own_table(shape):
    oracle = {**REAL, **BROKEN}[shape]
    with stub(shape):
        table = behaviour.served_now()
    pairs = [
        (heads, topk) for heads in range(1, 200) for topk in (1, 128, 192, 256, 512, 640, 1024)
    ]
    assert [pair for pair in pairs if oracle.has(*pair) != table.has(*pair)] == []
    assert oracle.max_tokens == table.max_tokens


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("pair_table", ("pairs", 64, {8, 16, 32, 64, 128})),
        ("contains_envelope", ("envelope", 64, set(range(1, 129)))),
        ("iterable_envelope", ("envelope", 64, set(range(1, 129)))),
        *((shape, ("none", 0, set())) for shape in ("module_absent", *BROKEN)),
    ],
)
def test_the_reader_returns_the_shape_the_token_limit_and_the_heads(shape, expected):
    with stub(shape):
        read = reference.capabilities()
    assert (read.shape, read.max_tokens, read.heads) == expected


def test_the_reader_prefers_the_public_query_and_can_do_without_it():
    with stub("contains_envelope"):
        mla = importlib.import_module("flashinfer.mla")
        mla.DecodeConfig.max_num_tokens = 32
        assert reference.read().max_tokens == 32
        del mla.supported_sparse_mla_sm120_configs
        assert (reference.read().max_tokens, len(reference.read().heads)) == (64, 128)
        assert reference.use_native_decode(np.int64(16), 1, np.int64(512))


@functools.cache
def cached_version():
    return importlib.import_module("flashinfer").__version__


def test_a_stub_hides_the_installed_release_and_leaks_nothing(tmp_path, monkeypatch):
    (tmp_path / "holder.py").write_text(
        "from flashinfer.mla._sparse_mla_sm120 import _DECODE_DSV4_DISPATCH"
    )
    (tmp_path / "bystander.py").write_text("LIMIT = 64")
    monkeypatch.syspath_prepend(tmp_path)
    with stub("module_absent"):  # stands for the installed one
        installed = importlib.import_module("flashinfer.mla")
        assert cached_version() == "0.6.12"
        with stub("pair_table"):
            assert cached_version() == importlib.metadata.version("flashinfer-python") == "0.6.18"
            importlib.import_module("holder")
            importlib.import_module("bystander")
        with stub("no_flashinfer"):
            assert importlib.util.find_spec("flashinfer") is None
            with pytest.raises(importlib.metadata.PackageNotFoundError):
                importlib.metadata.version("flashinfer_python")
        assert cached_version() == "0.6.12"
        assert sys.modules["flashinfer.mla"] is installed
        assert not {"holder", behaviour.TABLE_MODULE} & sys.modules.keys()
        assert sys.modules.pop("bystander").LIMIT == 64


def test_an_unknown_stub_is_named():
    with pytest.raises(BadInput, match="did you mean 'pair_table'"):
        folder_of("pair-table")


def test_the_fixture_serves_a_hosts_own_tests(repo):
    repo.write(
        "test_host.py",
        """
        import functools, sys

        @functools.lru_cache
        def version():
            import flashinfer
            return flashinfer.__version__

        def test_two_shapes(flashinfer_stub):
            flashinfer_stub("pair_table")
            assert version() == "0.6.18"
            flashinfer_stub("contains_envelope")
            assert version() == "0.7.0"

        def test_nothing_is_left():
            assert version.cache_info().currsize == 0
            assert not {"flashinfer", "torch"} & set(sys.modules)
        """,
    )
    repo.pytest("test_host.py").assert_outcomes(passed=2)


def test_a_reader_that_decides_at_import_and_caches_by_hand_meets_each_shape(repo):
    repo.targets(
        """
        try:
            from flashinfer.mla._sparse_mla_sm120 import _DECODE_DSV4_DISPATCH as TABLE
        except ImportError:
            TABLE = ()

        @dsv4.target("dispatch")
        def at_import(num_heads):
            return num_heads in {heads for heads, _ in TABLE}

        @dsv4.target("dispatch")
        def unguarded(num_heads):
            import flashinfer
            return False

        @dsv4.target("dispatch")
        def broken_glue(num_heads):
            return my_library.top_k(num_heads)
        """
    )
    repo.check("pair-table or contains-envelope or no-flashinfer", "--dsv4-shrink-time=0")
    verdicts = {key: result["kind"] or result["outcome"] for key, result in repo.results().items()}
    assert verdicts["dispatch.pair-table", "at_import"] == "pass"
    assert verdicts["dispatch.no-flashinfer", "at_import"] == "pass"
    assert verdicts["dispatch.contains-envelope", "at_import"] == "exception"
    assert verdicts["dispatch.no-flashinfer", "unguarded"] == "exception"
    assert verdicts["dispatch.pair-table", "broken_glue"] == "error"


def test_a_release_that_matches_no_stub_fails_with_what_differs(repo):
    shutil.copytree(folder_of("pair_table") / "flashinfer", repo.path / "flashinfer")
    table = repo.path / "flashinfer/mla/_sparse_mla_sm120.py"
    table.write_text(table.read_text().replace("= 64", "= 32").replace("1024)", "1024, 2048)"))
    result = repo.run("--dsv4-target=reference", "-k", "drift or dispatch.installed")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "dispatch.drift * violated by flashinfer 0.6.18, in reference/reader *",
            "*from the nearest, pair_table:",
            "*iteration: has also {(8, 2048), *",
            "*_DECODE_MAX_TOKENS: gives 32, where the stub gives 64",
        ]
    )
