"""A digest of the tensors that a case stands for, to show that two machines made the same bits."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from pytest_dsv4.contracts import dumps
from pytest_dsv4.contracts.buffers import Buffers
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.core.contracts import Contract, find_contract
from pytest_dsv4.core.targets import Device
from pytest_dsv4.harness.run import accelerator
from pytest_dsv4.harness.run.bits import as_integers


def fingerprint(device: Device, contract: str, case: Any) -> str | None:
    """None where the inputs hold no tensor."""
    digest, empty = hashlib.sha256(), True
    for tensor in _staged(
        find_contract(contract), case, accelerator.judge_for(torch.device(device))
    ):
        digest.update(as_integers(tensor).contiguous().cpu().numpy().tobytes())
        empty = False
    return None if empty else digest.hexdigest()[:32]


def _staged(contract: Contract, case: Any, device: torch.device) -> Iterator[torch.Tensor]:
    for stage in contract.stages:
        yield from _staged(find_contract(stage), getattr(case, stage), device)
    if kernel := find_kernel(contract.name):
        buffers = Buffers(kernel, case := dumps.expanded(kernel, case, None), device)
        for step in range(len(case.steps)):
            buffers.stage(step)
            yield from (buffer.staged for buffer in buffers.guarded.values())
