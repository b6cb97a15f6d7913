"""Writes one batch into the inputs. What a larger batch left past its end stays there."""

from __future__ import annotations

import itertools

import torch

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.metadata.cases import MAX_STEPS, Batch, MetadataCase
from pytest_dsv4.harness.run.bits import send


def stage(case: MetadataCase, step: int, staged: Tensors) -> None:
    _write(case.steps[step], step, staged)


def stage_for_capture(case: MetadataCase, step: int, staged: Tensors) -> None:
    _write(case.steps[step].for_capture(), MAX_STEPS + step, staged)


def _write(batch: Batch, number: int, staged: Tensors) -> None:
    prefixes = {
        "seq_lens": batch.lengths,
        "query_start_loc": [0, *itertools.accumulate(batch.queries)],
        "query_start_loc_cpu": [0, *itertools.accumulate(batch.on_host)],
    }
    for name, values in prefixes.items():
        staged[name][: len(values)] = send(values, staged[name].device)
    if (table := staged.get("block_table")) is not None:
        # No two entries are equal, in any step, and none is the 0 of the margins.
        blocks = torch.arange(table.numel(), device=table.device) + 1 + number * table.numel()
        table.copy_(blocks.view(table.shape))
