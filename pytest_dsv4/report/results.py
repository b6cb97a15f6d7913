"""What one clause came to on one target. Plain data, so that it can ride on a test report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pytest_dsv4.core.clauses import Level
from pytest_dsv4.core.errors import Kind
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.targets import Device, Serves
from pytest_dsv4.core.verdicts import Outcome


@dataclass
class Result:
    target: str
    clause: str
    level: Level
    """The clause's, or `hardened` where this target's callers never send such input."""
    rule: str
    outcome: Outcome
    device: Device
    hardware: str
    kind: Kind | None = None
    cases: int = 0
    """Distinct cases judged, up to and including the first that failed."""
    detail: str = ""
    """What was seen, or why the clause did not run."""
    blamed: str | None = None
    """Who is at fault, where that is not the whole target: a stage of a pipeline, or a library."""
    output: str = ""
    version: str | None = None
    path: str | None = None
    """Which code ran."""
    simulated: list[str] = field(default_factory=list)
    declared: dict[str, Any] = field(default_factory=dict)
    """The target's limits and claims."""
    expected_kinds: list[Kind] = field(default_factory=list)
    """For a negative control, the violations that count as catching it."""
    expected_blame: str | None = None
    expected: bool = False
    """Whether this is a violation that `--dsv4-expect-violation` asked for."""
    reason: str | None = None
    """From the entry in the known-failures file, if there is one."""
    stale: bool = False
    """Whether that entry's pinned case no longer fails as it says."""
    case: dict[str, Any] | None = None
    case_text: str = ""
    case_origin: str = ""
    inputs: str | None = None
    """A digest of the case's tensors."""
    inputs_note: str = ""
    """On a replay, whether they are those that the case file saw."""
    pictures: list[Picture] = field(default_factory=list)
    case_file: str | None = None
    script_file: str | None = None
    again: str | None = None
    """The command that runs the case again."""
    repeats: bool = True
    seconds: float = 0
    run: str = ""
    """In a merged report, the label of the run that this comes from."""
    symptom: str | None = None
    """A stable word for the check that failed."""
    other_symptoms: list[str] = field(default_factory=list)
    """Of the same kind, on other cases. Looked for only under `--dsv4-write-known`."""
    entry_symptoms: list[str] = field(default_factory=list)
    """Those that the entry in the known-failures file excuses."""
    idle: bool = False
    """The target was given no work, so this alone does not count as having checked it."""
    serves: Serves | None = None
    """Whether an engine runs this code by default, by a setting, or for another model."""
    failure_rate: float | None = None
    """The share of the case's calls beside a load that failed."""
    search_seconds: float = 0
    """`seconds`, less loading, compiling and shrinking. This is what a budget counts."""
    exhausted: bool = False
    """The clause had no new case left for this target."""
    known_in: str | None = None
    """The surveyed release that has this violation too."""
    known_cause: str | None = None
    """What the survey says of it."""

    @property
    def contract(self) -> str:
        return self.clause.partition(".")[0]

    @property
    def checked(self) -> bool:
        return self.outcome in ("pass", "violation", "known")

    @property
    def is_control(self) -> bool:
        return bool(self.expected_kinds)

    @property
    def fails_run(self) -> bool:
        if self.is_control and self.checked:
            return self.kind not in self.expected_kinds or self.blamed != self.expected_blame
        return self.stale or (self.outcome in ("violation", "error") and not self.expected)
