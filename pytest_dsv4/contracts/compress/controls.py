"""Negative controls: the reference, with one method replaced."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.compress.reference import Compressor
from pytest_dsv4.contracts.formats import Format
from pytest_dsv4.harness.run import accelerator

control = functools.partial(mutants.control, "compress")


# Faults in one entry


@control("rope-pairs-the-halves", "entry")
class RopePairsTheHalves(Compressor):
    def turn(self, latent: Tensor, last: Tensor) -> Tensor:
        pairs = torch.stack(latent[:, -64:].chunk(2, 1), 2).flatten(1)
        turned = torch.unflatten(super().turn(pairs, last), 1, (32, 2)).mT.flatten(1)
        return torch.cat((latent[:, :-64], turned), 1)


@control("turned-at-the-entry-number", "entry")
class TurnedAtTheEntryNumber(Compressor):
    def turn(self, latent: Tensor, last: Tensor) -> Tensor:
        return super().turn(latent, last // self.ratio)


@control("overlap-takes-the-other-halves", "first-group")
class OverlapTakesTheOtherHalves(Compressor):
    def halves(self, window: Tensor) -> tuple[Tensor, Tensor]:
        return super().halves(window.roll(self.width, 3))


@control("first-group-follows-zeros", "first-group")
class FirstGroupFollowsZeros(Compressor):
    def unless_first(self, before: Tensor, last: Tensor) -> Tensor:
        return before.masked_fill((last < self.ratio)[:, None, None, None], 0)


@control("pools-with-no-peak", "large-gates")
class PoolsWithNoPeak(Compressor):
    def shares(self, scores: Tensor) -> Tensor:
        return scores.exp() / scores.exp().sum(1, keepdim=True)


@control("norm-without-epsilon", "magnitudes")
class NormWithoutEpsilon(Compressor):
    def norm(self, pooled: Tensor) -> Tensor:
        self.epsilon = 0
        return super().norm(pooled)


# Faults in the state


@control("one-entry-a-chunk", "chunked-prefill")
class OneEntryAChunk(Compressor):
    """A chunk that resumes a request closes its open group, and no later one."""

    def completes(self, places: Tensor, positions: Tensor) -> Tensor:
        behind = (places.roll(self.ratio) == places) & (self.rows >= self.ratio)
        first_row = (self.rows - positions).clamp(min=0)
        resumed = (self.rows < positions) | (places[first_row] != places)
        return super().completes(places, positions) & ~(behind & resumed)

    def ends_among(self, places: Tensor, positions: Tensor) -> Tensor:
        ends = super().ends_among(places, positions)
        return ends.where(self.completes(places, positions)[ends], ends[:1])


@control("saves-before-it-reads", "chunked-prefill")
class SavesBeforeItReads(Compressor):
    """A chunk that is longer than the ring overwrites what its first group needs."""

    def gather(self, tokens: Tensor, places: Tensor, cells: Tensor, ends: Tensor) -> Tensor:
        self.save(tokens, self.is_among_last(self.ring, places), places, cells)
        return super().gather(tokens, places, cells, ends)


@control("rows-in-eight-bits", "long-chunks")
class RowsInEightBits(Compressor):
    def gather(self, tokens: Tensor, places: Tensor, cells: Tensor, ends: Tensor) -> Tensor:
        return super().gather(tokens, places, cells, ends % 256)


@control("state-in-bfloat16", "decode")
class StateInBfloat16(Compressor):
    def save(self, tokens: Tensor, kept: Tensor, places: Tensor, cells: Tensor) -> None:
        super().save(tokens.bfloat16().float(), kept, places, cells)


@control("keeps-rejected-drafts", "rejected-drafts")
class KeepsRejectedDrafts(Compressor):
    """It appends each token to its ring, and never steps back."""

    seen: Tensor | None = None

    def cells_of(self, places: Tensor, positions: Tensor) -> Tensor:
        if self.seen is None:
            self.seen = places.new_zeros(self.spare + 1)
        starts = torch.full_like(self.seen, 2**40).scatter_reduce_(0, places, positions, "amin")
        cells = self.seen[places] + positions - starts[places]
        self.seen.index_add_(0, places, torch.ones_like(places))
        return cells % self.ring


@control("drafts-overrun-the-ring", "rejected-drafts")
class DraftsOverrunTheRing(Compressor):
    def ring_size(self) -> int:
        return self.window


@control("saves-only-the-open-group", "rejected-drafts")
class SavesOnlyTheOpenGroup(Compressor):
    """It drops the accepted tokens of a group that a draft seemed to close."""

    def to_keep(self, places: Tensor, positions: Tensor) -> Tensor:
        ends = places.new_zeros(self.spare + 1).scatter_reduce_(0, places, positions + 1, "amax")
        return positions >= (ends[places] // self.ratio + 1) * self.ratio - self.window


@control("state-follows-the-batch-row", "interleaved")
class StateFollowsTheBatchRow(Compressor):
    def places_of(self, requests: Tensor) -> Tensor:
        arrives = (requests != requests.roll(1)) & (self.rows > 0)
        return super().places_of(arrives.cumsum(0).where(requests >= 0, -1))


@control("trusts-a-clean-place", "reused-place")
class TrustsACleanPlace(Compressor):
    """Only the ring's first contents mask the group before the first."""

    is_cleared = False

    def places_of(self, requests: Tensor) -> Tensor:
        if not self.is_cleared:
            self.state[:, :, 1], self.is_cleared = -torch.inf, True
        return super().places_of(requests)

    def unless_first(self, before: Tensor, last: Tensor) -> Tensor:
        return before


@control("takes-chunks-to-be-equal", "mixed-batches")
class TakesChunksToBeEqual(Compressor):
    """In a mixed batch it keeps of each chunk as many tokens as the first has."""

    phase = ""

    def plan(self, phase: str, query_start_loc: Tensor) -> None:
        self.phase, self.first = phase, max(1, int(query_start_loc[1]))

    def to_keep(self, places: Tensor, positions: Tensor) -> Tensor:
        count = min(self.first, self.ring) if self.phase == "mixed" else self.ring
        return self.is_among_last(count, places)


@control("padding-joins-place-0", "padding")
class PaddingJoinsPlace0(Compressor):
    def save(self, tokens: Tensor, kept: Tensor, places: Tensor, cells: Tensor) -> None:
        super().save(tokens, kept, places, cells)
        super().save(tokens, places == self.spare, places * 0, cells)


@control("places-in-five-bits", "many-requests")
class PlacesInFiveBits(Compressor):
    def save(self, tokens: Tensor, kept: Tensor, places: Tensor, cells: Tensor) -> None:
        super().save(tokens, kept & (places != self.spare), places % 32, cells)


@control("bucket-taken-for-the-tokens", "prefill-graphs")
class BucketTakenForTheTokens(Compressor):
    """The last chunk is taken to end where the buffer does, so its last tokens are not kept."""

    def to_keep(self, places: Tensor, positions: Tensor) -> Tensor:
        last = places[((places != self.spare).sum(0, keepdim=True) - 1).clamp(min=0)]
        return self.is_among_last(self.ring, places.where(places != self.spare, last))


# Faults in the store


@control("scales-beside-their-values", "stored", "wrong", "stray-write")
class ScalesBesideTheirValues(Compressor):
    def store(self, entries: Tensor, slots: Tensor, cache: Tensor, layout: Format) -> None:
        super().store(entries, slots, cache, replace(layout, is_whole=True))


@control("no-slot-is-slot-0", "no-slot", "stray-write", "wrong")
class NoSlotIsSlot0(Compressor):
    def store(self, entries: Tensor, slots: Tensor, cache: Tensor, layout: Format) -> None:
        super().store(entries.nan_to_num(), slots.clamp(min=0), cache, layout)


@control("entry-offset-wraps", "huge-offsets")
class EntryOffsetWraps(Compressor):
    def store(self, entries: Tensor, slots: Tensor, cache: Tensor, layout: Format) -> None:
        reach = 2**31 // cache.stride(0) * cache.shape[1]
        super().store(entries, slots.where(slots < 0, slots % reach), cache, layout)


# Faults that any kernel can have. These return their entries.


class _Plain(Compressor):
    def __call__(  # type: ignore[override]
        self, kv: Tensor, gate: Tensor, positions: Tensor, requests: Tensor
    ) -> Tensor:
        entries = super().__call__(*self.before(kv, gate, positions), requests, None, None)
        assert entries is not None
        return self.after(entries, kv)

    def before(self, kv: Tensor, gate: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return kv, gate, positions

    def after(self, entries: Tensor, kv: Tensor) -> Tensor:
        return entries


@control("assumes-dense-gates", "strides")
class AssumesDenseGates(_Plain):
    def before(self, kv: Tensor, gate: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return kv, gate.as_strided(gate.shape, (gate.shape[1], 1)), positions


@control("reads-a-last-position", "no-tokens", "exception")
class ReadsALastPosition(_Plain):
    def before(self, kv: Tensor, gate: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return kv, gate, positions + 0 * positions[-1]


@control("clears-its-kv", "leaves-inputs", "stray-write")
class ClearsItsKv(_Plain):
    def after(self, entries: Tensor, kv: Tensor) -> Tensor:
        kv.zero_()
        return entries


@control("entries-in-float32", "result-form")
class EntriesInFloat32(_Plain):
    def after(self, entries: Tensor, kv: Tensor) -> Tensor:
        return entries.float()


@control("reads-kv-on-the-default-stream", "current-stream", devices="cuda")
class ReadsKvOnTheDefaultStream(_Plain):
    def before(self, kv: Tensor, gate: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.cuda.stream(torch.cuda.default_stream()):
            return kv.clone(), gate, positions


@control("positions-frozen-at-capture", "graph-replay")
class PositionsFrozenAtCapture(_Plain):
    def plan(self, positions: Tensor) -> None:
        self.planned = positions.clone()  # at a new address each time

    def before(self, kv: Tensor, gate: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.in_graphs = [*getattr(self, "in_graphs", ()), self.planned]
        return kv, gate, self.planned


class _RoundsAtTimes(Compressor):
    """Either result is right, but they differ in their bits."""

    def rounds(self, pooled: Tensor) -> Tensor:
        raise NotImplementedError

    def norm(self, pooled: Tensor) -> Tensor:
        return super().norm(pooled.bfloat16().float().where(self.rounds(pooled), pooled))


@control("rounds-after-its-first-call", "repeatable", "unstable", repeatable=True)
class RoundsAfterItsFirstCall(_RoundsAtTimes):
    starts = 0

    def plan(self, positions: Tensor) -> None:
        self.starts += int((positions == 0).any())

    def rounds(self, pooled: Tensor) -> Tensor:
        return torch.full_like(pooled, self.starts > 1, dtype=torch.bool)


@control("rounds-in-graphs", "replay-bits", "unstable", repeatable=True)
class RoundsInGraphs(_RoundsAtTimes):
    def rounds(self, pooled: Tensor) -> Tensor:
        return torch.full_like(pooled, accelerator.is_capturing(), dtype=torch.bool)


@control("rounding-follows-the-batch", "independent-rows", "unstable", independent_rows=True)
class RoundingFollowsTheBatch(_RoundsAtTimes):
    def rounds(self, pooled: Tensor) -> Tensor:
        return pooled.nan_to_num().sum(0) > 0


MEMORY_FAULTS = memory_faults.controls_of(Compressor, "kv")
