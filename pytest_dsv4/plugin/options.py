"""The command line and the ini keys."""

from __future__ import annotations

import math
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import pytest

from pytest_dsv4.core.contracts import Device
from pytest_dsv4.core.errors import BadInput, unknown
from pytest_dsv4.core.profiles import PROFILES, Profile

_TIMEOUTS: dict[Device, float] = {"cuda": 10, "cpu": 60}

# Each is `--dsv4-NAME=VALUE`, and the ini key `dsv4_NAME`.
_WITH_INI = {
    "device": ("auto|cpu|cuda", "where targets run; cuda with no GPU is an error (default: auto)"),
    "profile": ("|".join(PROFILES), "how many cases to generate (default: ci)"),
    "seed": ("N", "seed for the generated cases (default: random; always printed)"),
    "timeout": ("S", "seconds that one case may spend in a target (default: 10; on a CPU 60)"),
    "load-timeout": ("S", "seconds that one case may spend loading or compiling (default: 1800)"),
    "shrink-time": ("S", "seconds for shrinking each violation (default: by profile; ci 30)"),
    "report": ("DIR", "write report.json, and a case file for each violation, to DIR"),
}
_FLAGS = {
    "only": "load none of the repository's own tests or conftests",
    "controls": "run the built-in negative controls and legal variants",
    "no-pinned": "use generated cases alone, without the pinned examples",
    "in-process": "use no worker process, for --pdb and debuggers",
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("dsv4", "DeepSeek-V4 conformance suite")
    targets = (
        "reference, vllm, sglang, flashinfer, one target (vllm/persistent), a module or a .py file"
    )
    group.addoption("--dsv4-target", action="append", metavar="T", help=f"repeatable: {targets}")
    parser.addini("dsv4_targets", f"what to check: {targets}", type="args")
    for name, (metavar, text) in _WITH_INI.items():
        group.addoption(f"--dsv4-{name}", metavar=metavar, help=text)
        parser.addini(f"dsv4_{name.replace('-', '_')}", text, default=None)
    for name, text in _FLAGS.items():
        group.addoption(f"--dsv4-{name}", action="store_true", help=text)
    group.addoption("--dsv4-replay", metavar="FILE", help="run one saved case again")


@dataclass(frozen=True)
class Settings:
    device: Device | None
    profile: Profile
    seed: int
    timeout: float | None
    load_timeout: float
    shrink_seconds: float
    report: Path | None
    replay: Path | None
    controls: bool
    pinned: bool
    in_process: bool

    def timeout_on(self, device: Device) -> float:
        return self.timeout or _TIMEOUTS[device]


def read_settings(config: pytest.Config) -> Settings:
    device = _Value(config, "device").choice(("auto", "cpu", "cuda"))
    profile = PROFILES[_Value(config, "profile").choice(PROFILES) or "ci"]
    seed = _Value(config, "seed").whole_number()
    shrink_seconds = _Value(config, "shrink-time").seconds(allow_zero=True)
    replay = config.getoption("dsv4_replay")
    return Settings(
        device=None if device in (None, "auto") else cast(Device, device),
        profile=profile,
        seed=secrets.randbelow(10**6) if seed is None else seed,
        timeout=_Value(config, "timeout").seconds(),
        load_timeout=_Value(config, "load-timeout").seconds() or 1800,
        shrink_seconds=profile.shrink_seconds if shrink_seconds is None else shrink_seconds,
        report=_Value(config, "report").path(),
        replay=None if replay is None else config.invocation_params.dir / Path(replay).expanduser(),
        controls=config.getoption("dsv4_controls"),
        pinned=not config.getoption("dsv4_no_pinned"),
        in_process=config.getoption("dsv4_in_process"),
    )


def ini_folder(config: pytest.Config) -> Path:
    """What paths in the ini file are relative to."""
    return config.inipath.parent if config.inipath else config.invocation_params.dir


class _Value:
    """An option if it is given, else its ini key."""

    def __init__(self, config: pytest.Config, name: str) -> None:
        key = f"dsv4_{name.replace('-', '_')}"
        value = config.getoption(key)
        self._label, self._folder = f"--dsv4-{name}", config.invocation_params.dir
        if value is None:
            self._label, self._folder = key, ini_folder(config)
            try:
                value = config.getini(key)
            except TypeError:  # pytest 9 wants a string in its own TOML table
                raise BadInput(f'{key} must be a string, as in {key} = "..."') from None
        self._text = None if value is None else str(value).strip()

    def choice(self, valid: Collection[str]) -> str | None:
        if self._text is not None and self._text not in valid:
            raise BadInput(unknown(self._label, self._text, valid))
        return self._text

    def whole_number(self) -> int | None:
        if self._text is not None and not (self._text.isdecimal() and len(self._text) <= 20):
            raise BadInput(f"{self._label} must be a whole number from 0, got {self._text!r}")
        return None if self._text is None else int(self._text)

    def seconds(self, allow_zero: bool = False) -> float | None:
        if self._text is None:
            return None
        try:
            number = float(self._text)
        except ValueError:
            number = math.nan
        if not (0 < number < math.inf or (allow_zero and number == 0)):
            least = "from 0" if allow_zero else "above 0"
            raise BadInput(f"{self._label} must be a number of seconds {least}, got {self._text!r}")
        return number

    def path(self) -> Path | None:
        if self._text == "":
            raise BadInput(f"{self._label} needs a folder")
        return None if self._text is None else self._folder / Path(self._text).expanduser()
