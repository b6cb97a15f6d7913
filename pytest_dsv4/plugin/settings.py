"""Reads the options and the ini keys, and the files that they name."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_dsv4.core.errors import BadInput, unknown
from pytest_dsv4.core.models import MODELS, Model
from pytest_dsv4.core.profiles import PROFILES, Profile
from pytest_dsv4.core.targets import Device, require_device
from pytest_dsv4.core.validation import require
from pytest_dsv4.plugin.expecting import Expectation
from pytest_dsv4.plugin.last_failures import LastFailures
from pytest_dsv4.report.cases import SavedCase, read_case
from pytest_dsv4.report.configs import read_config
from pytest_dsv4.report.folder import prepare_folder
from pytest_dsv4.report.known import KnownFailures, read_known

_CPU_TIMEOUT, _GPU_TIMEOUT = 60, 10


@dataclass(frozen=True)
class Settings:
    device: Device | None
    profile: Profile
    budget: float | None
    model: Model | None
    seed: int
    timeout: float | None
    load_timeout: float
    shrink_seconds: float
    report: Path | None
    replay: Path | None
    saved: SavedCase | None
    tensors: Path | None
    known: KnownFailures
    known_shipped: bool
    known_hangs: bool
    write_known: Path | None
    expected: tuple[Expectation, ...]
    controls: bool
    pinned: bool
    in_process: bool
    last_failures: LastFailures

    def timeout_on(self, device: Device) -> float:
        return self.timeout or (_CPU_TIMEOUT if device == "cpu" else _GPU_TIMEOUT)


def report_folder(config: pytest.Config) -> Path | None:
    if folder := _Value(config, "report").path():
        prepare_folder(folder)
    return folder


def read_settings(config: pytest.Config) -> Settings:
    device = _Value(config, "device").device()
    budget = _Value(config, "budget").seconds()
    profile = PROFILES[_Value(config, "profile").choice(PROFILES) or ("smoke" if budget else "ci")]
    seed = _Value(config, "seed").whole_number()
    shrink_seconds = _Value(config, "shrink-time").seconds(allow_zero=True)
    replay, write_known = (_Value(config, n, ini=False).path() for n in ("replay", "write-known"))
    expected = tuple(map(Expectation.parse, config.getoption("dsv4_expect_violation") or ()))
    require(
        not write_known or not (replay or expected),
        "--dsv4-write-known needs a whole run, not --dsv4-replay or --dsv4-expect-violation",
    )
    controls = config.getoption("dsv4_controls")
    require(
        not (controls and expected),
        "--dsv4-expect-violation is for your own code, so not with --dsv4-controls",
    )
    tensors = _Value(config, "tensors", ini=False).path()
    require(
        not (tensors and (replay or write_known or controls)),
        "--dsv4-tensors does not go with --dsv4-replay, --dsv4-write-known or --dsv4-controls",
    )
    # A file that is to be written may not exist yet. Where it does, its entries hold meanwhile.
    known = write_known or _Value(config, "known").path(blank_is_none=True)
    shipped = _Value(config, "known").text == "shipped" and not (replay or write_known)
    if replay or shipped or (write_known and not write_known.exists()):
        known = None
    if write_known:
        prepare_folder(write_known.parent, "the known failures")
    return Settings(
        device=device,
        profile=profile,
        budget=None if replay or tensors else budget,
        model=_Value(config, "model").model(),
        seed=secrets.randbelow(10**6) if seed is None else seed,
        timeout=_Value(config, "timeout").seconds(),
        load_timeout=_Value(config, "load-timeout").seconds() or 1800,
        shrink_seconds=profile.shrink_seconds if shrink_seconds is None else shrink_seconds,
        report=report_folder(config),
        replay=replay,
        saved=read_case(replay) if replay else None,
        tensors=tensors,
        known=read_known(known) if known else {},
        known_shipped=shipped,
        known_hangs=config.getoption("dsv4_known_hangs"),
        write_known=write_known,
        expected=expected,
        controls=controls,
        pinned=not config.getoption("dsv4_no_pinned"),
        in_process=config.getoption("dsv4_in_process"),
        last_failures=LastFailures(config),
    )


def short(path: Path, config: pytest.Config) -> str:
    here = config.invocation_params.dir
    return os.path.relpath(path, here) if path.is_relative_to(here) else str(path)


def ini_folder(config: pytest.Config) -> Path:
    """What paths in the ini file are relative to."""
    return config.inipath.parent if config.inipath else config.invocation_params.dir


class _Value:
    """An option if it is given, else its ini key."""

    def __init__(self, config: pytest.Config, name: str, ini: bool = True) -> None:
        key = f"dsv4_{name.replace('-', '_')}"
        value = config.getoption(key)
        self._label, self._folder = f"--dsv4-{name}", config.invocation_params.dir
        if value is None and ini:
            self._label, self._folder = key, ini_folder(config)
            try:
                value = config.getini(key)
            except TypeError:  # pytest 9 wants a string in its own TOML table
                raise BadInput(f'{key} must be a string, as in {key} = "..."') from None
        self.text = None if value is None else str(value).strip()

    def choice(self, valid: Collection[str]) -> str | None:
        if self.text is not None and self.text not in valid:
            raise BadInput(unknown(self._label, self.text, valid))
        return self.text

    def device(self) -> Device | None:
        if self.text is None or self.text == "auto":
            return None
        require_device(self._label, self.text)
        return self.text

    def whole_number(self) -> int | None:
        if self.text is not None and not (self.text.isdecimal() and len(self.text) <= 20):
            raise BadInput(f"{self._label} must be a whole number from 0, got {self.text!r}")
        return None if self.text is None else int(self.text)

    def seconds(self, allow_zero: bool = False) -> float | None:
        if self.text is None:
            return None
        try:
            number = float(self.text)
        except ValueError:
            number = math.nan
        if not (0 < number < math.inf or (allow_zero and number == 0)):
            least = "from 0" if allow_zero else "above 0"
            raise BadInput(f"{self._label} must be a number of seconds {least}, got {self.text!r}")
        return number

    def model(self) -> Model | None:
        """An empty option turns its ini key off."""
        if (path := self.path(blank_is_none=True)) is None:
            return None
        if named := MODELS.get(str(self.text).lower()):
            return named
        is_a_path = path.exists() or path.suffix == ".json"
        require(is_a_path, f"{unknown(self._label, self.text, MODELS)}, or a config.json")
        return read_config(path)

    def path(self, blank_is_none: bool = False) -> Path | None:
        """`blank_is_none` lets an empty option turn its ini key off."""
        require(blank_is_none or self.text != "", f"{self._label} needs a path")
        return self._folder / Path(self.text).expanduser() if self.text else None
