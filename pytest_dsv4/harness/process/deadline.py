"""Where the time of one request goes, and when that makes it a hang."""

from __future__ import annotations

from collections.abc import Callable

from pytest_dsv4.harness.run.activity import Activity

_PATIENCE = 10  # deadlines allowed to an interpreted kernel whose programs keep ending
_SIGHTINGS = 3  # in a row, of a helper at work. One may be an idle helper's heartbeat


class Clock:
    def __init__(self, timeout: float, helpers_at_work: Callable[[], bool]) -> None:
        self.timeout = timeout
        self.in_target = 0.0
        self.elsewhere = 0.0
        self.waited = 0.0
        """The part of `elsewhere` that went to compiling or loading."""
        self.last_target: str | None = None
        self._helpers_at_work = helpers_at_work
        self._activity = Activity()
        self._stalled = 0.0
        self._sightings = 0

    @property
    def waiting(self) -> str | None:
        """Either "compiling", "loading" or None."""
        return self._activity.waiting or ("compiling" if self._sightings >= _SIGHTINGS else None)

    @property
    def hung(self) -> bool:
        late = max(self._stalled, self.in_target / _PATIENCE) > self.timeout
        return late and bool(self._activity.target) and not self._sightings

    def advance(self, seconds: float) -> None:
        if self._activity.target and not self.waiting:
            self.in_target += seconds
            self._stalled += seconds
        else:
            self.elsewhere += seconds
            self.waited += seconds * bool(self.waiting)

    def hear(self, activity: Activity) -> None:
        # A call that has returned leaves the next a deadline of its own.
        if activity.progress > self._activity.progress or not activity.target:
            self._stalled = 0
        self._activity, self.last_target = activity, activity.target or self.last_target
        # Looking costs a read for each process of the machine, so a prompt call is spared it.
        suspect = self._sightings or self._stalled > min(1, self.timeout / 2)
        seen = activity.target and suspect and self._helpers_at_work()
        self._sightings = self._sightings + 1 if seen else 0
        if self.waiting:
            self.in_target = self._stalled = 0  # the wait began some time before it was noticed
