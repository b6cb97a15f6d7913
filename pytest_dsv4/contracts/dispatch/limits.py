"""What a dispatch target may declare, and what it then finds importable."""

from __future__ import annotations

import contextlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from pytest_dsv4.contracts.dispatch import stubs
from pytest_dsv4.contracts.dispatch.cases import DispatchCase
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Keywords, Target
from pytest_dsv4.core.validation import first_breach, require


@dataclass(frozen=True)
class DispatchKeywords(Keywords):
    # Limits.
    stubs: bool = True
    flashinfer_folder: str | None = None
    # Claims.
    reads_once: bool = False
    logger: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        folder = self.flashinfer_folder
        require(
            folder is None or Path(folder, "flashinfer", "__init__.py").is_file(),
            f"flashinfer_folder {folder} holds no flashinfer package",
        )


limits_of = DispatchKeywords.of


def installed(scope: Scope) -> str | None:
    if limits_of(scope.target).flashinfer_folder:
        return None
    spec = importlib.util.find_spec("flashinfer")
    return None if spec and spec.origin else "FlashInfer is not installed"


def surroundings(case: DispatchCase, target: Target) -> contextlib.AbstractContextManager[None]:
    if case.shape != "installed":
        return stubs.flashinfer_from(stubs.folder_of(case.shape))
    folder = limits_of(target).flashinfer_folder
    return stubs.flashinfer_from(Path(folder)) if folder else contextlib.nullcontext()


def refusal(case: DispatchCase, target: Target) -> str | None:
    overrides = any(question.force_padded is not None for question in case.questions)
    return first_breach({"force_padded": overrides and "force_padded" not in target.features})
