"""A compressor in torch, with a ring of tokens for each place. Triton writes its records.

Every shape is known on the host, so any step can be captured. Controls override its methods.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import stored
from pytest_dsv4.contracts.formats import FORMATS, Format, FormatName
from pytest_dsv4.core.declaring import target


@triton.jit(do_not_specialize=["page_size", "stride"])
def store_entries(
    entries: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    page_size: tl.tensor,
    stride: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = FORMAT.width
    slot = tl.load(slots + tl.program_id(0))
    if slot >= 0:
        values, scales = stored.locate(
            slot // page_size, slot % page_size, page_size, stride, FORMAT
        )
        entry = tl.load(entries + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))
        stored.store_record(cache + values, cache + scales, entry, FORMAT)


@target("compress", name="reference/compressor", repeatable=True, independent_rows=True)
class Compressor:
    def __init__(
        self,
        ratio: int,
        width: int,
        epsilon: float,
        next_n: int,
        max_requests: int,
        position_bias: Tensor,
        norm_weight: Tensor,
        cos_sin: Tensor,
        format: FormatName | None,
    ) -> None:
        self.ratio, self.width, self.epsilon, self.next_n = ratio, width, epsilon, next_n
        self.position_bias, self.norm_weight, self.cos_sin = position_bias, norm_weight, cos_sin
        self.format, self.spare = format, max_requests
        self.window = 8 if ratio == 4 else ratio
        self.ring = self.ring_size()
        shape = (max_requests + 1, self.ring, 2, position_bias.shape[1])
        self.state = position_bias.new_zeros(shape)
        """For each place and one to spare: the kv and the score of its last tokens, by position."""

    def __call__(
        self,
        kv: Tensor,
        gate: Tensor,
        positions: Tensor,
        requests: Tensor,
        cache: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor | None:
        self.rows = torch.arange(len(kv), device=kv.device)
        tokens = torch.stack((kv, gate + self.bias_at(positions)), 1)
        places = self.places_of(requests.long())
        cells = self.cells_of(places, positions)
        ends = self.ends_among(places, positions)
        window = self.gather(tokens, places, cells, ends)
        self.save(tokens, self.to_keep(places, positions), places, cells)
        entries = self.turn(self.norm(self.pool(window, positions[ends])), positions[ends])
        if cache is None:
            result = kv.new_zeros(len(kv), self.width, dtype=torch.bfloat16)
            return result.index_copy_(0, ends, entries.bfloat16())
        assert slots is not None
        assert self.format
        self.store(entries, slots[ends], cache, FORMATS[self.format])
        return None

    def ring_size(self) -> int:
        """Drafts must not overwrite the window that is needed if they are rejected."""
        return self.window + self.next_n

    def bias_at(self, positions: Tensor) -> Tensor:
        return self.position_bias[positions % self.ratio]

    def places_of(self, requests: Tensor) -> Tensor:
        return requests.where(requests >= 0, self.spare)

    def cells_of(self, places: Tensor, positions: Tensor) -> Tensor:
        return positions % self.ring

    def completes(self, places: Tensor, positions: Tensor) -> Tensor:
        return (places != self.spare) & ((positions + 1) % self.ratio == 0)

    def ends_among(self, places: Tensor, positions: Tensor) -> Tensor:
        """The rows that complete an entry, then others, up to the most that there could be."""
        order = (~self.completes(places, positions)).int().argsort(stable=True)
        return order[: len(order) // self.ratio + self.spare]

    def gather(self, tokens: Tensor, places: Tensor, cells: Tensor, ends: Tensor) -> Tensor:
        """[ends, window, 2, columns]: from this batch as far back as it goes, then the ring."""
        back = torch.arange(self.window - 1, -1, -1, device=ends.device)
        rows, place = ends[:, None] - back, places[ends, None]
        in_batch = (rows >= 0) & (places[rows.clamp(min=0)] == place)
        saved = self.state[place, (cells[ends, None] - back) % self.ring]
        return tokens[rows.clamp(min=0)].where(in_batch[..., None, None], saved)

    def to_keep(self, places: Tensor, positions: Tensor) -> Tensor:
        """The last tokens of each chunk, no two of which share a cell."""
        return self.is_among_last(self.ring, places)

    def is_among_last(self, count: int, places: Tensor) -> Tensor:
        return (self.rows + count >= len(places)) | (places.roll(-count) != places)

    def save(self, tokens: Tensor, kept: Tensor, places: Tensor, cells: Tensor) -> None:
        self.state[places.where(kept, self.spare), cells] = tokens

    def pool(self, window: Tensor, last: Tensor) -> Tensor:
        if self.ratio == 4:
            before, own = self.halves(window)
            window = torch.cat((self.unless_first(before, last), own), 1)
        return (window[:, :, 0] * self.shares(window[:, :, 1])).sum(1)

    def halves(self, window: Tensor) -> tuple[Tensor, Tensor]:
        return window[:, :4, :, : self.width], window[:, 4:, :, self.width :]

    def unless_first(self, before: Tensor, last: Tensor) -> Tensor:
        """A request's first group has none before it."""
        is_first = (last < self.ratio)[:, None, None]
        kv, scores = before.unbind(2)
        return torch.stack(
            (kv.masked_fill(is_first, 0), scores.masked_fill(is_first, -math.inf)), 2
        )

    def shares(self, scores: Tensor) -> Tensor:
        return scores.softmax(1)

    def norm(self, pooled: Tensor) -> Tensor:
        mean_square = pooled.square().mean(1, keepdim=True)
        return pooled * (mean_square + self.epsilon).rsqrt() * self.norm_weight

    def turn(self, latent: Tensor, last: Tensor) -> Tensor:
        cos, sin = self.cos_sin[last // self.ratio * self.ratio].chunk(2, 1)
        even, odd = latent[:, -64::2], latent[:, -63::2]
        turned = torch.stack((even * cos - odd * sin, even * sin + odd * cos), 2)
        return torch.cat((latent[:, :-64], turned.flatten(1)), 1)

    def store(self, entries: Tensor, slots: Tensor, cache: Tensor, layout: Format) -> None:
        if len(slots):
            launch = store_entries[(len(slots),)]
            launch(entries, slots, cache, cache.shape[1], cache.stride(0), layout)
