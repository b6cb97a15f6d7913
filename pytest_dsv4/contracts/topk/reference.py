"""Two top-k kernels, and the steps that they share.

Both find the key at rank k one byte at a time, then write the winners in index order, so ties go
to the lowest index and every run gives the same bits. Neither allocates nor synchronises.

The steps and the launchers share this one module because a negative control is a fresh copy of
it with one step replaced.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.core.declaring import target

BINS = tl.constexpr(256)
RING = tl.constexpr(3)
MAX_MEMBERS = tl.constexpr(32)
# A group's workspace: its ring of histograms, two tallies for each member, and its barrier.
TALLIES = tl.constexpr(3 * 256)
BARRIER = tl.constexpr(3 * 256 + 2 * 32)
GROUP_WORDS = tl.constexpr(1024)

_LEAST_SHARE, _MOST_SHARE = 2048, 32768  # of a row's scores, for one member
_SIZES = ["rows", "k", "stride", "bound", "pages", "page_size", "members"]


@triton.jit
def row_length(
    lengths: tl.tensor, row: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    return tl.maximum(tl.minimum(tl.load(lengths + row), tl.minimum(stride, bound)), 0)


@triton.jit
def row_scores(
    scores: tl.tensor, starts: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    first = scores + row.to(tl.int64) * stride
    if starts is not None:
        first += tl.load(starts + row)
    return first


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Integers that sort as the scores do. -0 equals 0, and NaN lies beyond the infinities."""
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32) << 16
    else:
        bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def load_keys(first: tl.tensor, index: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    live = index < end
    return ordered(tl.load(first + index, mask=live)), live


@triton.jit
def count_digits(
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shift: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The histogram of the next byte of the keys that lie in [low, high]."""
    counts = tl.full((BINS,), 0, tl.int32)
    for tile in range(begin, end, BLOCK):
        keys, live = load_keys(first, tile + tl.arange(0, BLOCK), end)
        digits = ((keys - low) >> shift) & (BINS - 1)
        counts += tl.histogram(digits, BINS, mask=live & (keys >= low) & (keys <= high))
    return counts


@triton.jit
def find_digit(counts: tl.tensor, need: tl.tensor) -> tl.tensor:
    """The bin that holds the `need`-th largest key."""
    from_top = tl.cumsum(counts, 0, reverse=True)
    return tl.sum((from_top >= need).to(tl.int32), 0) - 1


@triton.jit
def split_at(counts: tl.tensor, digit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many keys lie above that bin, and how many in it."""
    bins = tl.arange(0, BINS)
    return tl.sum(tl.where(bins > digit, counts, 0), 0), tl.sum(
        tl.where(bins == digit, counts, 0), 0
    )


@triton.jit
def settled(inside: tl.tensor, need: tl.tensor, shift: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether to stop refining: the whole bin is taken, or its keys are equal."""
    return (inside == need) | (shift == 0)


@triton.jit
def translate(
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tl.tensor:
    if table is not None:
        page = tl.load(table + row.to(tl.int64) * pages + index // page_size, mask=mask)
        index = page * page_size + index % page_size
    return index


@triton.jit
def write_short_row(
    out: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A row of at most k scores takes them all."""
    for tile in range(0, k, BLOCK):
        slot = tile + tl.arange(0, BLOCK)
        picks = translate(slot, slot < length, row, table, pages, page_size)
        tl.store(out + slot, tl.where(slot < length, picks, -1), mask=slot < k)


@triton.jit
def classify(
    keys: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sure winners, and the keys that tie for the last places."""
    return live & (keys > high), live & (keys >= low) & (keys <= high)


@triton.jit
def write_winners(
    out: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    need: tl.tensor,
    winners: tl.tensor,
    ties: tl.tensor,
    k: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the winners and the first `need` ties. `winners` and `ties` lie before `begin`."""
    for tile in range(begin, end, BLOCK):
        index = tile + tl.arange(0, BLOCK)
        keys, live = load_keys(first, index, end)
        wins, tied = classify(keys, live, low, high)
        marks = wins.to(tl.int32) + (tied.to(tl.int32) << 16)  # one scan counts both
        before = tl.cumsum(marks, 0) - marks
        earlier_ties = ties + (before >> 16)
        slot = winners + (before & 0xFFFF) + tl.minimum(earlier_ties, need)
        taken = (wins | (tied & (earlier_ties < need))) & (slot >= 0) & (slot < k)
        tl.store(out + slot, translate(index, taken, row, table, pages, page_size), mask=taken)
        total = tl.sum(marks, 0)
        winners += total & 0xFFFF
        ties += total >> 16


@triton.jit(do_not_specialize=_SIZES)
def per_row_kernel(
    scores: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    stride: tl.tensor,
    bound: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    length = row_length(lengths, row, stride, bound)
    picks = out + row.to(tl.int64) * k
    if length <= k:
        write_short_row(picks, length, k, row, table, pages, page_size, BLOCK)
    else:
        first = row_scores(scores, starts, row, stride)
        zero = tl.full((), 0, tl.int32)
        low, high, need, shift = zero - 0x7FFFFFFF - 1, zero + 0x7FFFFFFF, k, zero + 24
        while shift >= 0:
            counts = count_digits(first, zero, length, low, high, shift, BLOCK)
            digit = find_digit(counts, need)
            above, inside = split_at(counts, digit)
            need -= above
            low += digit << shift
            high = low + ((1 << shift) - 1)
            shift = tl.where(settled(inside, need, shift, rows), -1, shift - 8)
        write_winners(
            picks, first, zero, length, low, high, need, zero, zero,
            k, row, table, pages, page_size, BLOCK,
        )  # fmt: skip


@triton.jit
def meet(space: tl.tensor, meetings: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Wait until every member of the group has come this far. Returns the new count of meetings."""
    tl.debug_barrier()  # every thread's writes come before the program's arrival
    arrived = tl.atomic_add(space + BARRIER, 1, sem="acq_rel") + 1
    while arrived < (meetings + 1) * members:
        arrived = tl.atomic_add(space + BARRIER, 0, sem="acquire")
    tl.debug_barrier()
    return meetings + 1


@triton.jit
def turn_after_short_row(turn: tl.tensor) -> tl.tensor:
    """A short row clears no histogram, so the ring must stay where it is."""
    return turn


@triton.jit(do_not_specialize=_SIZES)
def persistent_kernel(
    scores: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    stride: tl.tensor,
    bound: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    workspace: tl.tensor,
    members: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A group of programs shares each row, and sums its histograms in a ring of three.

    In one turn a histogram is summed, the next is cleared, and a slow member may still be
    reading the last. With three, one barrier for each turn is enough.
    """
    group, member = tl.program_id(0) // members, tl.program_id(0) % members
    space = workspace + group * GROUP_WORDS
    bins, peers = tl.arange(0, BINS), tl.arange(0, MAX_MEMBERS)
    zero = tl.full((), 0, tl.int32)
    turn, meetings = zero, zero
    for row in range(group, rows, tl.num_programs(0) // members):
        row += zero  # the interpreter's loop variable is a plain int
        length = row_length(lengths, row, stride, bound)
        picks = out + row.to(tl.int64) * k
        if length <= k:
            if member == 0:
                write_short_row(picks, length, k, row, table, pages, page_size, BLOCK)
            turn = turn_after_short_row(turn)
        else:
            first = row_scores(scores, starts, row, stride)
            share = (length + members - 1) // members
            begin = member * share
            end = tl.minimum(begin + share, length)
            low, high, need, shift = zero - 0x7FFFFFFF - 1, zero + 0x7FFFFFFF, k, zero + 24
            my_winners, my_ties = zero, zero
            while shift >= 0:
                mine = count_digits(first, begin, end, low, high, shift, BLOCK)
                shared = space + turn % RING * BINS + bins
                tl.atomic_add(shared, mine, mask=mine != 0, sem="relaxed")
                if member == 0:
                    tl.store(space + (turn + 1) % RING * BINS + bins, 0)
                meetings = meet(space, meetings, members)
                turn += 1
                counts = tl.load(shared, volatile=True)
                digit = find_digit(counts, need)
                above, inside = split_at(counts, digit)
                my_above, my_ties = split_at(mine, digit)
                my_winners += my_above
                need -= above
                low += digit << shift
                high = low + ((1 << shift) - 1)
                shift = tl.where(settled(inside, need, shift, rows), -1, shift - 8)
            tallies = space + TALLIES
            tl.store(tallies + member, my_winners)
            tl.store(tallies + MAX_MEMBERS + member, my_ties)
            meetings = meet(space, meetings, members)
            earlier = peers < member
            winners = tl.sum(tl.load(tallies + peers, earlier, 0, volatile=True), 0)
            ties = tl.sum(tl.load(tallies + MAX_MEMBERS + peers, earlier, 0, volatile=True), 0)
            write_winners(
                picks, first, begin, end, low, high, need, winners, ties,
                k, row, table, pages, page_size, BLOCK,
            )  # fmt: skip


def arguments(
    scores: Tensor,
    lengths: Tensor,
    out: Tensor,
    max_seq_len: int,
    row_starts: Tensor | None,
    page_table: Tensor | None,
    page_size: int | None,
) -> dict[str, object]:
    """What both kernels take."""
    return {
        "scores": scores,
        "lengths": lengths,
        "starts": row_starts,
        "table": page_table,
        "out": out,
        "rows": out.shape[0],
        "k": out.shape[1],
        "stride": scores.stride(0),
        "bound": max_seq_len,
        "pages": 0 if page_table is None else page_table.stride(0),
        "page_size": page_size or 1,
        "BLOCK": 8192,
        "num_warps": 16,
    }


def select_per_row(
    scores: Tensor,
    lengths: Tensor,
    out: Tensor,
    max_seq_len: int,
    row_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
) -> None:
    shared = arguments(scores, lengths, out, max_seq_len, row_starts, page_table, page_size)
    per_row_kernel[(out.shape[0],)](**shared)


@functools.cache
def resident_programs(device: torch.device) -> int:
    """How many programs surely run at once, as members that wait for each other must."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).multi_processor_count)
    return 2


def members_for(rows: int, longest: int, device: torch.device) -> int:
    """Enough to fill the GPU, as far as each share is worth its meetings."""
    if device.type != "cuda":
        return 1  # the interpreter runs programs in turn, so a barrier between two never opens
    programs = resident_programs(device)
    wanted = max(min(programs // max(1, rows), longest // _LEAST_SHARE), -(-longest // _MOST_SHARE))
    return max(1, min(wanted, int(MAX_MEMBERS.value), programs))


def reset(workspace: Tensor) -> None:
    workspace.zero_()


class Persistent:
    """Owns the workspace, so calls on one instance must not overlap."""

    def __init__(self, device: torch.device) -> None:
        shape = (resident_programs(device), GROUP_WORDS.value)
        self.workspace = torch.zeros(shape, dtype=torch.int32, device=device)

    def __call__(
        self,
        scores: Tensor,
        lengths: Tensor,
        out: Tensor,
        max_seq_len: int,
        row_starts: Tensor | None = None,
        page_table: Tensor | None = None,
        page_size: int | None = None,
    ) -> None:
        longest = min(scores.shape[1], max_seq_len)
        members = members_for(len(out), longest, scores.device)
        groups = min(out.shape[0], resident_programs(scores.device) // members)
        shared = arguments(scores, lengths, out, max_seq_len, row_starts, page_table, page_size)
        if scores.is_cuda and longest <= 4096 * members:  # a lane costs as much with no score
            shared.update(BLOCK=2048, num_warps=8)
        reset(self.workspace[:groups])
        persistent_kernel[(groups * members,)](**shared, workspace=self.workspace, members=members)


per_row = target(
    "topk",
    name="reference/per-row",
    path="Triton radix select, one program for each row",
    ties="lowest",
    repeatable=True,
    independent_rows=True,
)(select_per_row)

persistent = target(
    "topk",
    name="reference/persistent",
    path="Triton radix select, a group of programs for each row (one program on a CPU)",
    ties="lowest",
    repeatable=True,
    independent_rows=True,
)(Persistent)
