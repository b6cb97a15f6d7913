"""The guarded inputs of one case. As in an engine they are made once, and each step is a prefix."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from pytest_dsv4.contracts.metadata.cases import Batch, MetadataCase
from pytest_dsv4.harness.run.bits import send
from pytest_dsv4.harness.run.guards import Guarded, check_all

_STALE_LENGTH = 77
"""What lies past a step's lengths until a larger step leaves its own there."""


class Buffers:
    def __init__(self, case: MetadataCase, device: torch.device) -> None:
        self.case = case
        self.device = device
        slots, host = case.max_requests, torch.device("cpu")
        self.seq_lens = Guarded("seq_lens", (slots,), torch.int32, device, _STALE_LENGTH)
        self.starts = Guarded("query_start_loc", (slots + 1,), torch.int32, device, 0)
        self.cpu_starts = Guarded("query_start_loc_cpu", (slots + 1,), torch.int32, host, 0)
        self._loads = itertools.count()
        self.table = None
        if case.table_width:
            shape = (slots, case.table_width)
            self.table = Guarded("block_table", shape, torch.int32, device, 0, case.table_stride)
        self.on_device = [buffer for buffer in (self.seq_lens, self.starts, self.table) if buffer]
        self.all = (*self.on_device, self.cpu_starts)

    def fixed_inputs(self) -> dict[str, object]:
        case = self.case
        return {
            "next_n": case.next_n,
            "max_requests": case.max_requests,
            "max_tokens": case.max_tokens,
            "compress_ratio": case.compress_ratio,
            "block_table_width": case.table_width,
            "device": self.device,
        }

    def stage(self, number: int) -> None:
        self.load(self.case.steps[number])

    def load(self, batch: Batch) -> dict[str, object]:
        """Write one step in place, and return its inputs."""
        count = len(batch.lengths)
        _fill(self.seq_lens, batch.lengths)
        _fill(self.starts, [0, *itertools.accumulate(batch.queries)])
        _fill(self.cpu_starts, [0, *itertools.accumulate(batch.on_host)])
        if self.table:
            # No two entries are equal, in any step, and none is the 0 of the margins.
            cells = self.table.staged.numel()
            blocks = torch.arange(cells, device=self.device) + 1 + next(self._loads) * cells
            self.table.staged.copy_(blocks.view(self.table.staged.shape))
            self.table.publish()
        return {
            **self.fixed_inputs(),
            "seq_lens": self.seq_lens.tensor[:count],
            "query_start_loc": self.starts.tensor[: count + 1],
            "query_start_loc_cpu": self.cpu_starts.tensor[: count + 1],
            "num_tokens": batch.num_tokens,
            "max_query_len": batch.max_query_len,
            "block_table": self.table.tensor[:count] if self.table else None,
        }

    def check(self) -> None:
        check_all(self.on_device)
        self.cpu_starts.check()


def _fill(buffer: Guarded, values: Sequence[int]) -> None:
    buffer.staged[: len(values)] = send(values, buffer.staged.device)
    buffer.publish()
