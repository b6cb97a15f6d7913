"""Judges one call's result. It only compares scores, so there is no rounding and no tolerance.

Any order is legal, and so is any choice among equal scores unless a tie rule is claimed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pytest_dsv4.contracts.kernel import POISON
from pytest_dsv4.contracts.oracles import Call, Judged, picture_of_choice
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.harness.run.bits import as_integers

_NO_SUCH_INDEX = 2**40


def judge(call: Call) -> Selection:
    case, inputs = call.case, call.inputs
    counts = inputs["lengths"].flatten().clamp(0, min(case.stride, case.max_seq_len))
    starts = inputs["row_starts"] if case.windows else torch.zeros_like(counts)
    has_nan = any(row.scores == "nan" for step in case.steps for row in step)
    table = inputs.get("page_table")
    out = call.outputs["out"]
    return Selection(
        inputs["scores"], starts, counts, out, table, case.page_size, call.when, has_nan
    )


@dataclass
class Selection(Judged):
    """One call's inputs and result."""

    scores: Tensor
    starts: Tensor
    counts: Tensor
    """How many scores each row selects from."""
    out: Tensor
    page_table: Tensor | None = None
    page_size: int = 0
    when: str = ""
    may_hold_nan: bool = False

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"out": self.out}

    def expect_right(self) -> None:
        if self.scores.is_cuda:
            from pytest_dsv4.contracts.topk import screen  # late: it imports Triton

            picks = self.out if self.page_table is None else self._picks
            if screen.is_exact(self.scores, self.starts, self.counts, picks):
                return
        cells = self.scores.shape[1] + 16 * self.out.shape[1]
        if not self.passes_in_parts(("scores", "starts", "counts", "out", "page_table"), cells):
            (self.expect_exact_or_in_range if self.may_hold_nan else self.expect_exact)()

    def summary(self) -> Tensor:
        """The scores that were taken, in order, and where a slot is empty, stray or a repeat."""
        inside = self._inside
        is_repeat = (ordered := inside.sort(dim=1).values) == ordered.roll(1, 1)
        flaws = is_repeat + 2 * (inside < 0) + 4 * (inside != self._picks)
        return torch.stack((as_integers(self._taken_scores()).sort(dim=1).values.long(), flaws))

    def expect_exact(self) -> None:
        """Each row holds the indices of its k largest scores, then -1."""
        self._expect_selected(excused=torch.zeros_like(self.counts, dtype=torch.bool))

    def expect_exact_or_in_range(self) -> None:
        """As `expect_exact`, but a row with NaN need only hold its own indices, once, or -1."""
        self._expect_selected(excused=(self.scores.isnan() & self._window()).any(1))

    def expect_ties_to(self, rule: str) -> None:
        """Of the scores equal to the least one taken, those with the lowest or highest indices."""
        self.expect_exact()
        tied = self._window() & (self.scores == self._taken_scores().amin(1, keepdim=True))
        order = torch.arange(self.scores.shape[1], dtype=torch.int32, device=self.out.device)
        order = order if rule == "lowest" else -order
        taken = self._taken()
        worst = torch.where(tied & taken, order, -(2**30)).amax(1)
        best = torch.where(tied & ~taken, order, 2**30).amin(1)

        def seen(row: int) -> str:
            took, left = abs(int(worst[row])), abs(int(best[row]))
            return f"took {self._name(row, took)} and left {self._name(row, left)}"

        self.blame_row(best < worst, seen, "tie-rule")

    def _difference(
        self, name: str, now: Tensor, before: Tensor, how: str, row: int, at: int
    ) -> str:
        what = "order" if now[row].sort().values.equal(before[row].sort().values) else "set"
        return f"the {what} differs: {super()._difference(name, now, before, how, row, at)}"

    def pictures(self, row: int) -> tuple[Picture, ...]:
        start, count = int(self.starts[row]), int(self.counts[row])
        scores = self.scores[row, start : start + count]
        return (
            (picture_of_choice(f"Row {row}", "index", scores, self._picks[row]),) if count else ()
        )

    @cached_property
    def _picks(self) -> Tensor:
        """`out` as positions within each row's window."""
        out = self.out.long()
        if self.page_table is None:
            return out
        physical, logical = self.page_table.long().sort(dim=1)
        page = out // self.page_size
        at = torch.searchsorted(physical, page).clamp(max=physical.shape[1] - 1)
        position = logical.gather(1, at) * self.page_size + out % self.page_size
        position = torch.where(physical.gather(1, at) == page, position, _NO_SUCH_INDEX)
        return torch.where(out < 0, out, position)

    @cached_property
    def _inside(self) -> Tensor:
        """`_picks`, with -1 for those that are out of range."""
        return self._picks.where((self._picks >= 0) & (self._picks < self.counts[:, None]), -1)

    def _expect_selected(self, excused: Tensor) -> None:
        """Distinct, in range and none missing leaves only -1 for the slots past the count."""
        picks, k = self._inside, self.out.shape[1]
        ordered, taken = picks.sort(dim=1).values, self._taken_scores()
        left = self.scores.masked_fill(self._taken() | ~self._window(), -math.inf)
        due = torch.arange(k, device=picks.device) < self.counts[:, None]
        outside = picks != self._picks
        repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != -1)
        missing = due & (picks == -1) & ~excused[:, None]
        beaten = ((left.amax(1) > taken.amin(1)) & ~excused)[:, None]
        if not torch.cat((outside, repeated, missing, beaten), dim=1).any():
            return
        unwritten, filled = self.out == POISON, (picks != -1).sum(1, keepdim=True)

        def never_written(row: int, slot: int) -> str:
            return f"{unwritten[row].sum()} of {k} slots were never written, from slot {slot}"

        def twice(row: int, at: int) -> str:
            return f"index {ordered[row, at]} was taken twice"

        def empty(row: int, slot: int) -> str:
            return (
                f"slot {slot} holds -1, but the first {due[row].sum()} slots are "
                f"due an index; {int(filled[row])} slots hold one"
            )

        def smaller(row: int, _: int) -> str:
            return self._wrong_picks(row, taken[row], left[row])

        best_left = left.amax(1, keepdim=True)
        # Many kernels take -inf for padding. That goes last, so that it hides no other fault.
        as_padding = best_left.isneginf() & (filled < due.sum(1, keepdim=True))
        self.blame_slot(unwritten, never_written, "unwritten")
        self.blame_slot(outside & ~as_padding, self._out_of_range, "out-of-range")
        self.blame_slot(repeated, twice, "taken-twice")
        self.blame_slot(missing & best_left.isposinf(), empty, "misses-inf")
        self.blame_slot(missing & ~as_padding, empty, "empty-slot")
        self.blame_slot(beaten & best_left.isposinf(), smaller, "misses-inf")
        self.blame_slot(beaten, smaller, "misses-larger")
        self.blame_slot(outside, self._out_of_range, "drops-minus-inf")
        self.blame_slot(missing, empty, "drops-minus-inf")

    def _out_of_range(self, row: int, slot: int) -> str:
        mapped = "" if self.page_table is None else "the page-table entries of "
        return (
            f"index out of range: slot {slot} holds {self.out[row, slot]}, "
            f"which is not among {mapped}the row's {self.counts[row]} scores"
        )

    def _wrong_picks(self, row: int, taken: Tensor, left: Tensor) -> str:
        start, count, k = int(self.starts[row]), int(self.counts[row]), self.out.shape[1]
        least = self.scores[row, start : start + count].float().topk(k).values[-1]
        # Ties at rank k can hide a miss among picks that are each good enough.
        wrong = max(int((taken < least).sum()), int((left > least).sum()))
        took, missed = start + int(self._picks[row, taken.argmin()]), int(left.argmax())
        return (
            f"{wrong} of {k} picks are wrong; "
            f"took {self._name(row, took)}, missed {self._name(row, missed)}"
        )

    def _window(self) -> Tensor:
        column = torch.arange(self.scores.shape[1], device=self.out.device)
        return (column >= self.starts[:, None]) & (column < (self.starts + self.counts)[:, None])

    def _taken(self) -> Tensor:
        rows, width = self.scores.shape
        column = torch.where(self._inside < 0, width, self._inside + self.starts[:, None])
        taken = torch.zeros(rows, width + 1, dtype=torch.bool, device=self.out.device)
        return taken.scatter_(1, column, True)[:, :width]

    def _taken_scores(self) -> Tensor:
        """+inf in the slots that hold -1."""
        column = torch.where(self._inside < 0, 0, self._inside + self.starts[:, None])
        return self.scores.gather(1, column).masked_fill(self._inside < 0, math.inf)

    def _name(self, row: int, column: int) -> str:
        return f"index {column - int(self.starts[row])} ({self.scores[row, column].item():.9g})"
