"""Which sources of targets a run asks for, and why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pytest

from pytest_dsv4.plugin import sources
from pytest_dsv4.plugin.settings import Settings, ini_folder
from pytest_dsv4.plugin.sources import Request


@dataclass(frozen=True)
class Choice:
    requests: list[Request]
    why: str
    by_name: bool
    """Whether the user named them, so that each must check something."""


def in_the_ini_file(config: pytest.Config) -> list[Request]:
    texts = [part for text in config.getini("dsv4_targets") for part in text.split(",") if part]
    return [Request(text, ini_folder(config)) for text in texts]


def choose(config: pytest.Config, settings: Settings, wanted: Sequence[str | None]) -> Choice:
    """`wanted` are the targets that test ids or a case file name."""
    here = config.invocation_params.dir
    option = [Request(text, here) for text in config.getoption("dsv4_target") or ()]
    builtin = [Request(name, here) for name in wanted if name and sources.is_builtin(name)]
    listed = in_the_ini_file(config)
    if settings.controls:
        ours = [Request("controls", here), Request("variants", here)]
        own = [replace(r, only_controls=True) for r in listed if not sources.is_builtin(r.text)]
        why = "--dsv4-target and --dsv4-controls" if option else "--dsv4-controls"
        return Choice([*(option or own), *ours], why, False)
    if option:
        return Choice(option, "--dsv4-target", True)
    if wanted and len(builtin) == len(wanted):
        return Choice(
            builtin, f"named by the {'case file' if settings.replay else 'test ids'}", True
        )
    if listed:
        return Choice([*listed, *builtin], "the ini key dsv4_targets", True)
    if installed := [Request(e, here) for e in sources.engines() if sources.is_installed(e)]:
        return Choice([*installed, *builtin], "installed", False)
    why = f"none of {', '.join(sources.engines())} is installed"
    return Choice([Request("reference", here), *builtin], why, False)
