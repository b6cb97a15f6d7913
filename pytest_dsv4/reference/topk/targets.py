"""The two top-k kernels, as targets."""

from pytest_dsv4.core.targets import target
from pytest_dsv4.reference.topk import kernels

per_row = target(
    "topk",
    name="reference/per-row",
    path="Triton radix select, one program for each row",
    ties="lowest",
    repeatable=True,
)(kernels.select_per_row)

persistent = target(
    "topk",
    name="reference/persistent",
    path="Triton radix select, a group of programs for each row (one program on a CPU)",
    ties="lowest",
    repeatable=True,
)(kernels.Persistent)
