"""What an engine is held to follows from its release, and never from its source."""

import pytest

from pytest_dsv4.adapters.releases import Release, installed


@pytest.mark.parametrize(
    ("number", "after"),
    [
        *((old, False) for old in ("0.5.19", "0.5.20", "0.5.20.post1", "0.5.20rc1", "0.5.20+fork")),
        *((new, True) for new in ("0.5.21", "1.0.1", "0.5.21rc0", "1.0.1+fork.3")),
        *((main, True) for main in ("0.5.21.dev7+g1a2b", "0.5.20.post2.dev7+g1a2b")),
        *((untold, True) for untold in ("0.0.0.dev0", "0.1.dev1+g1a2b", "nightly", None)),
    ],
)
def test_development_builds_and_forks_count_as_the_next_release(number, after):
    assert Release("sglang", number).is_after("0.5.20") == after


def install(folder, version):
    (folder / "sglang").mkdir(parents=True)
    (folder / "sglang/__init__.py").touch()
    if version:
        (folder / f"sglang-{version}.dist-info").mkdir()
        metadata = f"Name: sglang\nVersion: {version}\n"
        (folder / f"sglang-{version}.dist-info/METADATA").write_text(metadata)
    return folder


def test_a_checkout_does_not_take_the_number_of_the_release_that_it_hides(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "site", "0.5.19"))
    assert installed("sglang").number == "0.5.19"
    monkeypatch.syspath_prepend(install(tmp_path / "checkout", None))
    assert installed("sglang").number is None


@pytest.mark.parametrize(("version", "outcome"), [("0.5.19", "not-run"), ("1.0.1", "error")])
def test_what_a_release_lacks_is_told_from_what_has_been_taken_out(repo, version, outcome):
    install(repo.path, version)
    router = "router.packed or sm103 or log1p and router.weights"
    repo.run(
        "--dsv4-target=sglang", "-k", f"dispatch.pair-table or ({router}) and triton and not hash"
    )
    assert len(repo.results()) >= 4
    assert {result["outcome"] for result in repo.results().values()} == {outcome}
