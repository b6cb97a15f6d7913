"""Strategies for histories, and the fitting of pinned ones.

Each step is drawn by itself, and only then laid on the lengths that the steps before it left. So
the shrinker can drop any step, and the rest still end as near to a group's boundary as they did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hypothesis import strategies as st

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.compress.cases import (
    MAX_HISTORY,
    MAX_TOKENS,
    Chunk,
    CompressCase,
    Phase,
    Step,
    Values,
)
from pytest_dsv4.contracts.compress.limits import (
    formats_of,
    limits_of,
    needs_a_cache,
    refusal,
    shapes_taken,
)
from pytest_dsv4.contracts.drawing import Drawing, drawn
from pytest_dsv4.contracts.formats import FormatName
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target

_PARTS = 3
"""Further requests take these parts in turn, each a little differently."""
_ANYWHERE = (*[0] * 7, 1, 2, 3, 7, 61)
"""The lengths of a chunk that aims at no boundary. 0 stands for one that does."""
_FIRST_ANYWHERE = (*[0] * 10, 1, 61)


class _Part(NamedTuple):
    """What one request does in a step, whichever the phase turns out to be."""

    rests: bool
    new: bool
    prefills: bool
    reach: int
    end: int
    tokens: int
    drafts: int
    accepts: int


class _Plan(NamedTuple):
    phase: Phase
    parts: tuple[_Part, ...]
    order: int


@dataclass(frozen=True)
class Histories:
    """A prefill, some steps, and mostly a last chunk, which reads whatever they left behind."""

    phases: tuple[Phase, ...] = ("prefill",)
    steps: tuple[int, int] = (1, 3)
    """The least and the most of those between."""
    requests: tuple[int, ...] = (1, 2, 3)
    gpu_requests: tuple[int, ...] = (5,)
    soak_requests: tuple[int, ...] = ()
    reaches: tuple[int, ...] = (0, 4, 8, 20)
    """A prefill chunk ends near the first boundary that is more than so many tokens away."""
    gpu_reaches: tuple[int, ...] = (124, 252)
    soak_reaches: tuple[int, ...] = ()
    ends: tuple[int, ...] = (-2, -1, 0, 1, -3, -5, 3, -1)
    """How far past that boundary."""
    ratios: tuple[int, ...] = (4, 128, 2, 1)
    """Any of these that the target takes, or failing that any at all."""
    turnover: tuple[bool, ...] = ()
    """Whether a prefill chunk is a new request's, in the place of one that has finished."""
    buckets: tuple[int, ...] = (0,)
    """Steps of one phase are padded alike, to the longest and this many tokens more."""
    gpu_buckets: tuple[int, ...] = ()
    cached: bool = False
    plain: bool = False
    """Into no cache, if the target can do without."""
    replayed: bool = False
    far: bool = False
    values: tuple[Values, ...] = ("ordinary",)
    exponents: tuple[int, ...] = (0,)
    sharpness: tuple[int, ...] = (0, 0, 2)
    shifts: tuple[int, ...] = (0,)
    strided: bool = False
    prefill_graphs: bool = False

    def __call__(self, scope: Scope) -> st.SearchStrategy[CompressCase]:
        return drawn(lambda drawing: _Draw(self, drawing, scope).case())


class _Draw:
    def __init__(self, of: Histories, drawing: Drawing, scope: Scope) -> None:
        self.of, self.drawing, self.target = of, drawing, scope.target
        self.limits, self.on_gpu = limits_of(scope.target), scope.on_gpu
        soaks = self.on_gpu and scope.profile == "soak"
        self.reaches = of.reaches + of.gpu_reaches * self.on_gpu + of.soak_reaches * soaks
        shapes = shapes_taken(self.target, of.cached)
        shapes = [shape for shape in shapes if shape[0] in of.ratios] or shapes
        # Ratio 1 has no state to get wrong.
        self.ratio, self.width = drawing.pick(*shapes, *(s for s in shapes if s[0] > 1))
        depths = [n for n in self.limits.next_n if n > 1]
        drafts = {"verify", "mixed"} & {*of.phases}
        self.next_n = drawing.pick(*(depths or [1]) if drafts else (1, 1, *depths[:2]))
        count = drawing.pick(
            *of.requests, *of.gpu_requests * self.on_gpu, *of.soak_requests * soaks
        )
        self.most_tokens = min(self.limits.max_rows, MAX_TOKENS)
        # Every request can reach a boundary in one step. An interpreter affords fewer tokens.
        self.share = max(self.ratio + 3, self.next_n)
        room = self.most_tokens if self.on_gpu else 512
        self.count = min(count, self.limits.max_requests, room // self.share)
        self.lengths: dict[int, int] = {}
        self.has_an_entry = False

    def case(self) -> CompressCase:
        of, pick = self.of, self.drawing.pick
        least, most = of.steps
        plans = [self.drawing.part(lambda d: self._plan(d, ("prefill",), opens=True))]
        plans += self.drawing.several(lambda d: self._plan(d, of.phases), least, most)
        steps = [step for plan in plans if (step := self._step(plan)).chunks]
        if most and (pick(False, *[True] * 7) or not self.has_an_entry):
            steps.append(self._last_step())
        extra = pick(*of.buckets, *of.gpu_buckets * self.on_gpu)
        steps = self._padded(steps, extra) if of.buckets != (0,) else steps
        while sum(step.tokens for step in steps) > MAX_HISTORY:
            steps.pop()
        case = CompressCase(
            self.ratio,
            self.width,
            tuple(steps),
            self.count,
            self.next_n,
            values=pick(*of.values),
            exponent=pick(*of.exponents),
            sharpness=pick(*of.sharpness),
            shift=pick(*of.shifts),
            strided=of.strided,
            prefill_graphs=of.prefill_graphs,
            seed=self.drawing.below(256),
        )
        formats = formats_of(self.target, self.width)
        may_be = formats and not of.plain
        if not (of.cached or needs_a_cache(self.target) or (may_be and pick(False, True))):
            return case
        size, gap = pick(*self.limits.page_sizes), pick(0, int(self.limits.any_page_stride))
        case = in_a_cache(case, self.target, pick(*formats), size, gap)
        if of.far and case.pool:
            far = pools.far_away(case.pool, self.target, 2**32, straddling=pick(False, True))
            if not self.limits.any_page_stride:
                far = replace(case.pool, first_page=2**32 // case.pool.page_stride + 1)
            return replace(case, pool=far)
        return case

    def _plan(self, drawing: Drawing, phases: tuple[Phase, ...], opens: bool = False) -> _Plan:
        pick, below = drawing.pick, drawing.below

        def part(is_first: bool) -> _Part:
            return _Part(
                # The first is in every step. The others may miss one.
                rests=not is_first and not opens and pick(False, False, False, True),
                new=bool(self.of.turnover) and pick(*self.of.turnover),
                prefills=pick(False, True),
                reach=pick(*self.reaches),
                end=below(len(self.of.ends)),
                tokens=pick(*_FIRST_ANYWHERE if opens else _ANYWHERE) if self.of.steps[1] else 0,
                drafts=below(8),
                accepts=pick(0, 0, 1, 1, 2, 3, 5, 15),
            )

        phase, parts = pick(*phases), tuple(part(not index) for index in range(_PARTS))
        return _Plan(phase, parts, below(6))

    def _step(self, plan: _Plan) -> Step:
        phase = "decode" if plan.phase == "verify" and self.next_n == 1 else plan.phase
        places = [(place + plan.order // 2) % self.count for place in range(self.count)]
        decodes: list[Chunk] = []
        prefills: list[Chunk] = []
        room = self.most_tokens
        for place in places[:: -1 if plan.order % 2 else 1]:
            part, lap = plan.parts[place % _PARTS], place // _PARTS
            if part.rests:
                continue
            if phase == "prefill" or (phase == "mixed" and (part.prefills or part.new)):
                others = (self.count - len(decodes) - len(prefills) - 1) * self.share
                chunk = self._prefill(place, part, lap, room - others)
                prefills.append(chunk)
            else:
                ragged = self.next_n - (part.drafts + place + 1) % self.next_n
                tokens = {"decode": 1, "verify": self.next_n}.get(phase, ragged)
                chunk = Chunk(place, tokens, max(0, tokens - 1 - part.accepts - lap % 2))
                decodes.append(chunk)
            room -= chunk.tokens
            self._accept(chunk)
        return Step(phase, (*decodes, *prefills))  # as vLLM orders a batch

    def _prefill(self, place: int, part: _Part, lap: int, room: int) -> Chunk:
        new = part.new and place in self.lengths
        start = 0 if new else self.lengths.get(place, 0)
        reach = 0 if lap > 1 else part.reach
        end = round_up(start + reach + 1, self.ratio)
        end += self.of.ends[(part.end + lap) % len(self.of.ends)]
        # A history of one step has no other chance to complete an entry.
        while end <= start or (end < self.ratio and not self.of.steps[1]):
            end += self.ratio
        tokens = max(1, min(part.tokens or end - start, room))
        replayed = min(tokens, self.ratio * (part.drafts % 3)) * self.of.replayed
        return Chunk(place, tokens, new=new, replayed=replayed)

    def _accept(self, chunk: Chunk) -> None:
        start = 0 if chunk.new else self.lengths.get(chunk.place, 0)
        self.has_an_entry |= start + chunk.tokens >= self.ratio
        self.lengths[chunk.place] = start + chunk.tokens - chunk.rejected

    def _last_step(self) -> Step:
        ratio, lengths = self.ratio, self.lengths.items()
        return Step("prefill", tuple(Chunk(place, ratio - at % ratio) for place, at in lengths))

    def _padded(self, steps: list[Step], extra: int) -> list[Step]:
        def padded(step: Step) -> Step:
            unit = self.next_n if step.phase == "verify" else 1
            longest = max(other.tokens for other in steps if other.phase == step.phase)
            # Only a prefill has buckets of thousands of tokens.
            bucket = longest + (min(extra, 16) * unit if step.is_uniform else extra)
            bucket = min(bucket, self.most_tokens // unit * unit)
            return replace(step, padding=max(0, bucket - step.tokens))

        return [padded(step) for step in steps]


def in_a_cache(
    case: CompressCase, target: Target, format: FormatName, page_size: int, gap: int = 0
) -> CompressCase:
    slots = max(sum(case.entries) + 2, page_size + 1)  # so that there is a second page
    if limits_of(target).any_page_stride:
        pool = pools.pool_for(target, format, page_size, slots, gap)
    else:
        pool = pools.dense_pool(target, format, page_size, slots)
    return replace(case, pool=pool, sink_slot=not limits_of(target).slot_zero)


def examples(
    *steps: Step, cached: bool = False, **fields: Any
) -> Callable[[Scope], Iterator[CompressCase]]:
    """One fixed history, from a public bug report, at each of a target's ratios with a state."""

    def fitted(scope: Scope) -> Iterator[CompressCase]:
        target = scope.target
        for ratio, width in dict(reversed(shapes_taken(target, cached))).items():
            if ratio == 1:
                continue
            case = CompressCase(ratio, width, steps, **fields)
            if cached or needs_a_cache(target):
                size = limits_of(target).page_sizes[0]
                case = in_a_cache(case, target, formats_of(target, width)[0], size)
            if refusal(case, target) is None:
                yield case

    return fitted
