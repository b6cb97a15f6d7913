"""The guarded buffers of one case."""

from __future__ import annotations

from collections import defaultdict

import torch

from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.contracts.topk import values
from pytest_dsv4.contracts.topk.cases import Row, TopkCase
from pytest_dsv4.harness.run.bits import mix, send
from pytest_dsv4.harness.run.guards import POISON, Guarded

_CHUNK_CELLS = 2**23  # bounds the int64 temporaries


class Buffers:
    def __init__(self, case: TopkCase, device: torch.device, clobbers_scores: bool = False) -> None:
        self.case = case
        self.device = device
        dtype, junk = getattr(torch, case.dtype), values.JUNK[case.junk]
        shape = (case.rows, case.width)
        self.scores = Guarded("scores", shape, dtype, device, junk, case.stride)
        self.scores.scratch = clobbers_scores
        self.out = self._integers("out", (case.rows, case.k), POISON, writable=True)
        # Margins hold values that are safe to act on: a kernel that reads them must not hang.
        self.lengths = self._integers("lengths", (case.rows,), 1)
        self.row_starts = self.page_table = None
        if case.windows:
            self.row_starts = self._integers("row_starts", (case.rows,), 0)
        if case.page_size:
            pages = units_for(case.width, case.page_size)
            self.page_table = self._integers("page_table", (case.rows, pages), 0)
        optional = filter(None, (self.row_starts, self.page_table))
        self.metadata = (self.lengths, *optional)
        self.all = (self.scores, self.out, *self.metadata)

    def _integers(
        self, name: str, shape: tuple[int, ...], fill: int, writable: bool = False
    ) -> Guarded:
        return Guarded(name, shape, torch.int32, self.device, fill, writable=writable)

    def inputs(self) -> dict[str, object]:
        return {
            "k": self.case.k,
            "max_seq_len": self.case.max_seq_len,
            "page_size": self.case.page_size or None,
            "device": self.device,
            "row_starts": None,
            "page_table": None,
            **{buffer.name: buffer.tensor for buffer in self.all},
        }

    def stage(self, number: int) -> None:
        """Prepare the inputs of one step. The target sees them once they are published."""
        step = self.case.steps[number]
        salts = [mix(mix(mix(self.case.seed), number), row) for row in range(len(step))]
        self.lengths.staged.copy_(send([row.length for row in step], self.device))
        if self.row_starts:
            self.row_starts.staged.copy_(send([row.start for row in step], self.device))
        if self.page_table:
            self._stage_pages(self.page_table.staged, send(salts, self.device))
        self.scores.staged.fill_(values.JUNK[self.case.junk])
        alike: dict[Row, list[int]] = defaultdict(list)
        for index, row in enumerate(step):
            alike[row].append(index)
        for row, indices in alike.items():
            if count := self.case.count(row):
                window = self.scores.staged[:, row.start : row.start + count]
                plan = send([[index, salts[index]] for index in indices], self.device)
                for chunk in torch.split(plan, max(1, _CHUNK_CELLS // count)):
                    window[chunk[:, 0]] = values.expand(row, count, chunk[:, 1], self.case.dtype)

    def _stage_pages(self, table: torch.Tensor, salts: torch.Tensor) -> None:
        """No page serves two rows, and page 0, which the margins name, serves none."""
        rows, pages = table.shape
        order = values.shuffle(torch.arange(pages, device=self.device), salts[:, None])
        table.copy_(1 + order * rows + torch.arange(rows, device=self.device)[:, None])
