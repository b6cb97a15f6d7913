"""A history of batches, as a recipe."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture, by_step
from pytest_dsv4.core.validation import require

SHAPES = ((4, 512), (128, 512), (2, 512), (4, 128), (1, 512))
"""Each ratio and width that a model has. Width 128 is the indexer's."""
MAX_STEPS = 64
MAX_TOKENS = 16384
MAX_HISTORY = 2**16
MAX_REQUESTS = 1024
MAX_NEXT_N = 16
_CHUNKS_SHOWN = 6

Phase = Literal["prefill", "decode", "verify", "mixed"]
Values = Literal["ordinary", "tiny", "zeros", "huge"]


@dataclass(frozen=True)
class Chunk:
    """One request's tokens in one step. They follow those that it has had accepted."""

    place: int
    tokens: int
    rejected: int = 0
    """The last ones, which are drafts that turn out wrong."""
    new: bool = False
    """The request that had this place has finished, and another starts at position 0."""
    replayed: int = 0
    """The first ones, whose entries are in the cache already, and so have no slot."""

    def __post_init__(self) -> None:
        require(0 <= self.rejected < self.tokens, "a chunk needs a token that is not rejected")
        require(0 <= self.replayed <= self.tokens, "replayed must be 0 to a chunk's tokens")


@dataclass(frozen=True)
class Step:
    phase: Phase
    chunks: tuple[Chunk, ...]
    padding: int = 0
    """Tokens of no request, after the others."""

    def __post_init__(self) -> None:
        places = {chunk.place for chunk in self.chunks}
        require(len(places) == len(self.chunks), "a step has one chunk of a request at most")
        require(self.padding >= 0, "padding must not be negative")
        require(self.tokens <= MAX_TOKENS, f"a step has {MAX_TOKENS} tokens at most")

    @cached_property
    def tokens(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks) + self.padding

    @property
    def is_uniform(self) -> bool:
        return self.phase in ("decode", "verify")


class Span(NamedTuple):
    """A chunk, with what follows from the steps before it."""

    chunk: Chunk
    request: int
    """Counted in the order of arrival."""
    start: int

    @property
    def end(self) -> int:
        return self.start + self.chunk.tokens

    def describe(self) -> str:
        chunk, last = self.chunk, f" to {self.end - 1}" * (self.chunk.tokens > 1)
        notes = [f"{chunk.rejected} rejected"] * bool(chunk.rejected)
        notes += [f"{chunk.replayed} with no slot"] * bool(chunk.replayed)
        return " ".join([f"place {chunk.place} at {self.start}{last}", *map("({})".format, notes)])


@dataclass(frozen=True)
class CompressCase(KernelCase):
    ratio: int
    width: int
    steps: tuple[Step, ...]
    max_requests: int = 1
    next_n: int = 1
    """The most tokens that a step verifies for one request."""
    pool: Pool | None = None
    """Without one, the target returns its entries."""
    sink_slot: bool = False
    """Slot 0 is never named, and the target may write anything there."""
    values: Values = "ordinary"
    sharpness: int = 0
    """A gate lies within 2 to this power of its middle."""
    shift: int = 0
    """That middle, in units of 200."""
    strided: bool = False
    prefill_graphs: bool = False
    """Where steps are replayed, so are those of `prefill` and `mixed`."""
    seed: int = 0
    others: int = 0
    """A further seed, for the values of each place but 0."""
    exponent: int = 0
    """`kv` is times 2 to this power."""

    def __post_init__(self) -> None:
        require(abs(self.exponent) <= 30, "exponent must be -30 to 30")
        require((self.ratio, self.width) in SHAPES, f"ratio and width must be one of {SHAPES}")
        require(1 <= len(self.steps) <= MAX_STEPS, f"a history has 1 to {MAX_STEPS} steps")
        total = sum(step.tokens for step in self.steps)
        require(total <= MAX_HISTORY, f"a history has {MAX_HISTORY} tokens at most")
        require(1 <= self.max_requests <= MAX_REQUESTS, f"max_requests must be 1 to {MAX_REQUESTS}")
        require(1 <= self.next_n <= MAX_NEXT_N, f"next_n must be 1 to {MAX_NEXT_N}")
        require(-8 <= self.sharpness <= 7, "sharpness must be -8 to 7")
        require(self.shift in (-1, 0, 1), "shift must be -1, 0 or 1")
        for step, spans in zip(self.steps, self.spans, strict=True):
            self._validate(step, spans)
        if self.pool:
            require(self.pool.layout.width == self.width, "the format must be as wide as an entry")
            require(self.pool.slots > sum(self.entries), "the pool needs more slots than entries")
        require(not self.sink_slot or self.pool, "sink_slot needs a pool")

    def _validate(self, step: Step, spans: list[Span]) -> None:
        each = self.next_n if step.phase == "verify" else 1
        require(step.padding % each == 0, "a verify step is padded with whole requests")
        for chunk, _, start in spans:
            require(0 <= chunk.place < self.max_requests, "each place must be below max_requests")
            fits = not step.is_uniform or (start and chunk.tokens == each)
            require(fits, f"a {step.phase} step has {each} tokens of each request, after a prefill")
            drafted = step.phase != "prefill" and start and chunk.tokens <= self.next_n
            require(drafted or not chunk.rejected, "only drafts are rejected, next_n - 1 at most")

    @cached_property
    def spans(self) -> list[list[Span]]:
        """For each step."""
        held: dict[int, tuple[int, int]] = {}
        steps: list[list[Span]] = []
        arrived = 0
        for step in self.steps:
            steps.append([])
            for chunk in step.chunks:
                if chunk.new or chunk.place not in held:
                    held[chunk.place], arrived = (arrived, 0), arrived + 1
                steps[-1].append(span := Span(chunk, *held[chunk.place]))
                held[chunk.place] = span.request, span.end - chunk.rejected
        return steps

    @cached_property
    def reaches(self) -> list[int]:
        """For each request, its greatest length, rejected drafts included."""
        ends: dict[int, int] = {}
        for span in (span for spans in self.spans for span in spans):
            ends[span.request] = max(span.end, ends.get(span.request, 0))
        return list(ends.values())

    @property
    def entries(self) -> list[int]:
        return [reach // self.ratio for reach in self.reaches]

    @cached_property
    def max_seq_len(self) -> int:
        return round_up(max([1, *self.reaches]), 256)

    @cached_property
    def max_tokens(self) -> int:
        return max(1, *(step.tokens for step in self.steps))

    @property
    def columns(self) -> int:
        """Of `kv` and of `gate`. At ratio 4 a token has a half for each of two entries."""
        return self.width * (2 if self.ratio == 4 else 1)

    @property
    def fused_columns(self) -> int:
        """At ratio 1 the model has no gate."""
        return self.columns * (1 if self.ratio == 1 else 2)

    @property
    def is_v4(self) -> bool:
        return self.ratio > 2

    @property
    def epsilon(self) -> float:
        return 1e-6 if self.is_v4 else 1e-20

    def describe(self) -> str:
        parts = [
            f"ratio {self.ratio}, width {self.width}, {self.max_requests} place"
            + "s" * (self.max_requests > 1),
            *[f"next_n {self.next_n}"] * (self.next_n > 1),
            *([f"into {self.pool.describe()}"] if self.pool else []),
            *[f"kv: {self.values}"] * (self.values != "ordinary"),
            *[f"kv times 2^{self.exponent}"] * bool(self.exponent),
            *[f"gates times 2^{self.sharpness}"] * bool(self.sharpness),
            *[f"gates near {200 * self.shift}"] * bool(self.shift),
            *["strided kv and gate"] * self.strided,
            *["prefills in graphs too"] * self.prefill_graphs,
        ]
        lines = [", ".join(parts)]
        for number, (step, spans) in enumerate(zip(self.steps, self.spans, strict=True), 1):
            shown = [span.describe() for span in spans[:_CHUNKS_SHOWN]]
            shown += [f"{len(spans) - _CHUNKS_SHOWN} more"] * (len(spans) > _CHUNKS_SHOWN)
            shown += [f"padding of {step.padding}"] * bool(step.padding)
            lines.append(f"step {number}, {step.phase}: {'; '.join(shown) or 'no tokens'}")
        return "\n".join(lines)

    def picture(self) -> Picture:
        ends = [[span.end for span in spans] for spans in self.spans]
        return by_step("The history", "request", "length", ends)
