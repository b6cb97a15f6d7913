"""Which release of an engine is installed, and so what it is held to.

Claims, features and limits follow from this alone. If they followed from the source, to take a
fix out would take its check away too.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.core.targets import UNTAGGED


@dataclass(frozen=True)
class Release:
    engine: str
    number: str | None

    def __str__(self) -> str:
        return f"{self.engine} {self.number or 'of unknown version'}"

    def is_after(self, last_without: str) -> bool:
        """So is a development build of the next release, and a build that does not say."""
        with contextlib.suppress(InvalidVersion):
            version = Version(self.number or "")
            base, last = Version(version.base_version), Version(last_without)
            built_on_it = base == last and version.is_postrelease and version.is_devrelease
            return base > last or built_on_it or base < UNTAGGED
        return True

    def lacks(self, what: str, last_without: str) -> str | None:
        """The keyword `unavailable`, for a target that came after that release."""
        return None if self.is_after(last_without) else f"{self} has no {what}"


def installed(engine: str, distribution: str | None = None) -> Release:
    try:
        found = importlib.metadata.distribution(distribution or engine)
    except importlib.metadata.PackageNotFoundError:
        return Release(engine, None)
    # A checkout that is ahead of an installed release on the path is not that release.
    own = Path(str(found.locate_file(engine)))
    is_hidden = (own / "__init__.py").exists() and not own.samefile(folder_of(engine))
    return Release(engine, None if is_hidden else found.version)
