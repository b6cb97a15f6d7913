"""The known failures that the package holds, of the releases that were surveyed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import InvalidVersion, Version

from pytest_dsv4.core.targets import UNTAGGED, Target, is_in_an_adapter
from pytest_dsv4.report.known import KnownFailures, read_known

_FOLDER = Path(__file__).parents[1] / "known"


@dataclass(frozen=True)
class Shipped:
    entries: KnownFailures = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """For each engine, which release's entries these are."""


def shipped_for(targets: Iterable[Target]) -> Shipped:
    entries: KnownFailures = {}
    notes = []
    own = (t for t in targets if is_in_an_adapter(t.source) and not t.stages)
    for release in dict.fromkeys(filter(None, (target.keywords.version for target in own))):
        if path := _file_for(release):
            surveyed = path.stem.replace("-", " ", 1)
            for key, entry in read_known(path).items():
                entries[key] = dataclasses.replace(entry, shipped_for=surveyed)
            in_place = f", in place of {release}, which was not surveyed" * (surveyed != release)
            notes.append(f"shipped known failures: those of {surveyed}{in_place}")
        else:
            notes.append(f"shipped known failures: none for {release}, or for an earlier release")
    return Shipped(entries, tuple(notes))


def _file_for(release: str) -> Path | None:
    """A build that does not say which release it is gets the newest."""
    engine, _, number = release.partition(" ")
    files = {Version(p.stem.partition("-")[2]): p for p in _FOLDER.glob(f"{engine}-*.toml")}
    try:
        installed = Version(number)
    except InvalidVersion:
        installed = Version("0")
    earlier = [version for version in files if version <= installed or installed < UNTAGGED]
    return files[max(earlier)] if earlier else None
