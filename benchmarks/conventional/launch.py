"""The conventional test of `launch`."""

from __future__ import annotations

import torch

from benchmarks.conventional.calls import call
from pytest_dsv4.contracts.launch import recording
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    """On the architecture at hand, which is all that such a test sees."""
    for rows in (1, 16, 64):
        given = {"logits": torch.randn(rows, 384), "bias": torch.randn(384), "rows": rows}
        with recording.observed(subject.device) as seen:
            call(subject, arch=90, experts=384, top_k=6, scoring="sqrtsoftplus", **given)
        assert all(launch.pdl == launch.waits for launch in seen)
