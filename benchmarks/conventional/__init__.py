"""The peer for `detection`: a kernel test as they are usually written.

Normal scores, a fixed grid of shapes and features, eager calls, and a tolerance.
"""

from __future__ import annotations

import importlib

import torch

from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    """Raises if the target fails. A pipeline is tested stage by stage."""
    for part in subject.stages or [subject]:
        test = importlib.import_module(f"{__name__}.{part.target.contract}")
        torch.manual_seed(0)
        with part.device:
            test.check(part)
