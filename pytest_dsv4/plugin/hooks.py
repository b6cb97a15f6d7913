"""What `-p pytest_dsv4` loads: the options, the markers, and the decision to run the suite."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_dsv4.core.clauses import LEVELS
from pytest_dsv4.core.contracts import contract_names
from pytest_dsv4.plugin import ids
from pytest_dsv4.plugin.options import add_options


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    options = early_config.known_args_namespace
    replaying = options.dsv4_replay or options.dsv4_tensors
    if options.dsv4_only or (replaying and not options.file_or_dir):
        options.noconftest = True
    try:
        yield
    except BaseException as problem:  # so the suite, which would replace the report, never starts
        if options.dsv4_report:
            from pytest_dsv4.plugin.reporting import replace_report

            folder = early_config.invocation_params.dir / Path(options.dsv4_report).expanduser()
            replace_report(folder, early_config, f"a conftest failed to load: {problem}")
        raise


def pytest_configure(config: pytest.Config) -> None:
    markers = {
        "dsv4": "every test of the conformance suite",
        "control": "a negative control, which its clause must catch",
        "variant": "a legal variant, which must pass",
        **{level: f"a dsv4 clause: {meaning}" for level, meaning in LEVELS.items()},
        **{name: f"a clause of the {name} contract" for name in contract_names()},
    }
    for name, meaning in markers.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")

    options = config.option
    has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    parsed = {arg: ids.parse(arg, config.invocation_params.dir) for arg in config.args}
    selectors = [selector for selector in parsed.values() if selector]
    replaying = options.dsv4_replay is not None or options.dsv4_tensors is not None
    asks = ("target", "only", "controls", "expect_violation", "write_known")
    asked = replaying or any(getattr(options, f"dsv4_{name}") for name in asks)
    if has_paths and not selectors and not asked:
        return
    host_args = [arg for arg in config.args if not parsed[arg]]
    if options.dsv4_only or (replaying and not has_paths):
        host_args = []

    # Imported late: a run without the suite should not pay for Hypothesis.
    from pytest_dsv4.plugin.suite import Suite

    config.pluginmanager.register(Suite(config, selectors, host_args), "dsv4-suite")
