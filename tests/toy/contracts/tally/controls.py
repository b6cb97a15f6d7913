"""A faulty target for each standard clause."""

import functools

import torch
from pytest_dsv4.contracts.tally import reference

from pytest_dsv4.contracts import memory_faults, mutants

control = functools.partial(mutants.control, "tally")


@control("clears-its-values", "leaves-inputs", "stray-write")
def clears_its_values(values, slots, totals):
    sums = reference.tally(values, slots, totals)
    values.zero_()
    return sums


@control("counts-in-slot-0", "leaves-inputs", "stray-write")
def counts_in_slot_0(values, slots, totals):
    """Inside the updated buffer, but outside the part that the step names."""
    totals[0] += 1
    return reference.tally(values, slots, totals)


@control("forgets-earlier-steps", "reused-buffers")
def forgets_earlier_steps(values, slots, totals):
    """Right until a slot holds what an earlier step left."""
    return reference.tally(values, slots, totals.index_fill_(0, slots, 7))


@control("takes-a-first-row", "no-rows", "exception")
def takes_a_first_row(values, slots, totals):
    return reference.tally(values.view(-1, len(values[0])), slots, totals)


@control("assumes-dense-values", "strides")
def assumes_dense_values(values, slots, totals):
    return reference.tally(values.as_strided(values.shape, (4, 1)), slots, totals)


def wrapped(values, at):
    starts = (row * values.stride(0) % at + values.storage_offset() for row in range(len(values)))
    return torch.stack([values.as_strided((4,), (1,), start) for start in starts])


@control("row-offset-wraps", "huge-offsets")
def row_offset_wraps(values, slots, totals):
    return reference.tally(wrapped(values, 2**31), slots, totals)


@control("unsigned-row-offset-wraps", "unsigned-offsets")
def unsigned_row_offset_wraps(values, slots, totals):
    return reference.tally(wrapped(values, 2**32), slots, totals)


@control("tallies-on-the-default-stream", "current-stream", devices="cuda")
def tallies_on_the_default_stream(values, slots, totals):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return reference.tally(values, slots, totals)


@control("values-frozen-at-capture", "graph-replay")
class ValuesFrozenAtCapture:
    def __call__(self, values, slots, totals):
        if not torch.cuda.is_current_stream_capturing():
            self.values = values.clone()
        return reference.tally(self.values, slots, totals)


@control("drifts", "repeatable", "unstable", repeatable=True)
class Drifts:
    calls = 0

    def __call__(self, values, slots, totals):
        self.calls += 1
        return reference.tally(values, slots, totals) + self.calls % 2 / 8


@control("other-bits-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_bits_in_graphs(values, slots, totals):
    return reference.tally(values, slots, totals) + torch.cuda.is_current_stream_capturing() / 8


@control("bits-follow-the-batch", "independent-rows", "unstable", independent_rows=True)
def bits_follow_the_batch(values, slots, totals):
    return reference.tally(values, slots, totals) + values.sum() % 32 / 128


MEMORY_FAULTS = memory_faults.controls_of(reference.tally, "values")
