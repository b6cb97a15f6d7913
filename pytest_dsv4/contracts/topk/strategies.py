"""Strategies for whole top-k cases, and the fitting of pinned ones."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hypothesis import strategies as st

from pytest_dsv4.contracts.conditioned import Loaded
from pytest_dsv4.contracts.drawing import Drawing, drawn, one_of
from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.contracts.standard import Cases
from pytest_dsv4.contracts.topk import rows
from pytest_dsv4.contracts.topk.cases import MAX_WIDTH, Junk, Litter, Row, TopkCase
from pytest_dsv4.contracts.topk.layout import Layout, lay_out, most_rows, most_width
from pytest_dsv4.contracts.topk.limits import limits_of, page_sizes, refusal, widest_of
from pytest_dsv4.contracts.topk.rows import Room, RowKind
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.conditions import Conditions

# Either side of the batch sizes at which kernels change path.
_GPU_ROWS = (1, 2, 3, 4, 6, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 100, 128)
_GPU_LENGTHS = (4096, 8192, 20000, 32768, 40000, 65536, 131072, 262144, MAX_WIDTH)
_CPU_ROWS = (1, 2, 3)
_CPU_LENGTHS = (4096, 8192, 20000)
_MOST_PREFILL_SCORES = 2**27  # vLLM cuts a prefill into chunks of 512 MiB of scores


@dataclass(frozen=True)
class Batches:
    """Cases whose every step holds at least one row of the kind under test.

    A step is up to three distinct rows, dealt out over the batch.
    """

    kind: RowKind
    beside: RowKind = rows.benign
    """The other rows. `kind` itself is mixed in."""
    steps: tuple[int, ...] = (1,)
    row_counts: tuple[int, ...] = _GPU_ROWS
    lengths: tuple[int, ...] = _GPU_LENGTHS
    """Choices for the greatest length."""
    cpu_row_counts: tuple[int, ...] = _CPU_ROWS
    cpu_lengths: tuple[int, ...] = _CPU_LENGTHS
    min_widths: tuple[int, ...] = (0, 0, 4096, 32768)
    gaps: tuple[int, ...] = (0, 64, 256)
    dtype: Dtype | None = None
    any_junk: bool = False
    windows: bool = False
    paged: bool = False
    any_features: bool = False
    """Sometimes give row starts or a page table, to a target that takes them."""
    litters: tuple[Litter, ...] = ()

    def __call__(self, scope: Scope) -> st.SearchStrategy[TopkCase]:
        return drawn(lambda drawing: self.draw_case(drawing, scope))

    def draw_case(self, drawing: Drawing, scope: Scope) -> TopkCase:
        on_gpu = scope.on_gpu
        k = drawing.pick(*sorted(limits_of(scope.target).k))
        count = drawing.pick(*(self.row_counts if on_gpu else self.cpu_row_counts))
        longest = drawing.pick(*(self.lengths if on_gpu else self.cpu_lengths))
        room = Room(drawing.choices, k, min(max(longest, k + k // 2 + 1), most_width(scope)))
        layout = self.draw_layout(room, scope)
        count = min(count, most_rows(scope))
        steps = [self.draw_step(room, count, layout) for _ in range(room.pick(*self.steps))]
        return lay_out(scope, k, steps, layout)

    def draw_layout(self, room: Room, scope: Scope) -> Layout:
        limits = limits_of(scope.target)
        dtypes = sorted(limits.dtypes, reverse=True)
        allowed: dict[Junk, bool] = {"inf": limits.infinite_scores, "nan": limits.nan_scores}
        other_junk = [junk for junk in allowed if allowed[junk] and self.any_junk]

        def wanted(feature: str) -> bool:
            return self.any_features and feature in scope.target.features and room.pick(False, True)

        paged = self.paged or wanted("page_table") or "page_table" in limits.requires
        return Layout(
            dtype=self.dtype or room.pick(dtypes[0], dtypes[0], *dtypes),
            min_width=room.pick(*self.min_widths),
            gap=room.pick(*self.gaps),
            bound=room.pick("width", "longest", "uncompressed"),
            junk=room.pick("large", *other_junk),
            windows=self.windows or wanted("row_starts"),
            page_size=room.pick(*page_sizes(scope.target)) if paged else 0,
            seed=room.below(256),
            litter=room.pick(*self.litters) if self.litters else "zeros",
        )

    def draw_step(self, room: Room, count: int, layout: Layout) -> list[Row]:
        others = [one_of(self.beside, self.kind)] * room.below(max(1, min(count, 3)))
        kinds = [rows.windowed(k) if layout.windows else k for k in (self.kind, *others)]
        return deal(room, [kind(room) for kind in kinds], count)


def deal(room: Room, palette: Sequence[Row], count: int) -> list[Row]:
    """`count` rows from `palette`, with each of them at least once."""
    if len(palette) == 1:
        return [palette[0]] * count
    order = room.pick("cycle", "reverse", "shuffle", "blocks")
    picks = [row % len(palette) for row in range(count)]
    if order == "reverse":
        picks.reverse()
    elif order == "blocks":
        picks.sort()
    elif order == "shuffle":
        picks = _shuffled(picks, room.below(8))
    return [palette[pick] for pick in picks]


def _shuffled(picks: list[int], salt: int) -> list[int]:
    order = sorted(range(len(picks)), key=lambda i: zlib.crc32(b"%d" % ((i + 1) * (salt + 977))))
    return [picks[i] for i in order]


class Interleaved(Batches):
    """Long, short, long rows for whichever number of program groups a kernel has.

    Group g takes rows g, g + groups, g + 2 groups. Blocks of `run` rows meet that exactly when
    `run` is the number of groups, and a shuffle meets it by chance for any number.
    """

    def draw_step(self, room: Room, count: int, layout: Layout) -> list[Row]:
        palette = [self.kind(room), self.beside(room)]
        runs = [run for run in (1, 2, 3, 4, 6, 8, 16, 33) if 2 * run < count]
        run = room.pick(None, *runs, None, None)
        if run is not None:
            return [palette[row // run % 2] for row in range(count)]
        picks = _shuffled([row % 5 // 3 for row in range(count)], room.below(16))
        return [palette[pick] for pick in picks]


@dataclass(frozen=True)
class Oversized(Batches):
    """The longest rows claim more than there is: more than the stride, or than `max_seq_len`."""

    past_bound: bool = False

    def draw_case(self, drawing: Drawing, scope: Scope) -> TopkCase:
        case = super().draw_case(drawing, scope)
        excess = drawing.pick(1, 7, 1000, case.width, 2**31)
        if not self.past_bound:
            return overrun(case, excess)
        cut = drawing.pick(1, 100, units_for(case.width, 3))
        return overrun(case, drawing.pick(0, excess), bound=max(1, longest(case) - cut))


def longest(case: TopkCase) -> int:
    return max(row.length for row in case.distinct_rows())


def overrun(case: TopkCase, excess: int, bound: int | None = None) -> TopkCase:
    """`case`, with its longest rows `excess` past the stride. It must have no gap."""
    length = min(case.stride + excess, 2**31 - 1) if excess else longest(case)
    victims = {row for row in case.distinct_rows() if row.length == longest(case)}
    steps = tuple(
        tuple(dataclasses.replace(row, length=length) if row in victims else row for row in step)
        for step in case.steps
    )
    max_seq_len = bound or max(case.max_seq_len, case.stride)
    return dataclasses.replace(case, steps=steps, max_seq_len=max_seq_len)


class Grouped(Batches):
    """The lengths have a row for each request, and a column for each of its tokens."""

    def draw_case(self, drawing: Drawing, scope: Scope) -> TopkCase:
        case = super().draw_case(drawing, scope)
        most = scope.model.next_n if scope.model else 8
        depths = [n for n in (2, 6, 3, 4) if case.rows % n == 0 and n <= most]
        return dataclasses.replace(case, next_n=drawing.pick(*depths, *depths, 1))

    def draw_step(self, room: Room, count: int, layout: Layout) -> list[Row]:
        """No two lengths of a request are alike, or in the order that drafts would have."""
        kinds = (self.kind, rows.short, self.beside, rows.middling, rows.empty)
        palette = [(rows.windowed(kind) if layout.windows else kind)(room) for kind in kinds]
        return [palette[row % len(palette)] for row in range(count)]


@dataclass(frozen=True)
class Prefills(Batches):
    """A few kinds of row, repeated over a large batch."""

    batches: tuple[int, ...] = ()
    cpu_batches: tuple[int, ...] = ()
    soak_lengths: tuple[int, ...] = ()

    def draw_case(self, drawing: Drawing, scope: Scope) -> TopkCase:
        on_gpu, limits = scope.on_gpu, widest_of(scope.target)
        batch = min(drawing.pick(*(self.batches if on_gpu else self.cpu_batches)), limits.max_rows)
        k = drawing.pick(*sorted(limits.k)[: None if on_gpu else 1])
        lengths = self.lengths + self.soak_lengths * (scope.profile == "soak") if on_gpu else (0,)
        longest = min(drawing.pick(*lengths), _MOST_PREFILL_SCORES // batch)
        room = Room(drawing.choices, k, min(max(longest, k + k // 4 + 1), most_width(scope)))
        layout = dataclasses.replace(self.draw_layout(room, scope), batch=batch)
        return lay_out(scope, k, [self.draw_step(room, 3, layout)], layout)


@dataclass(frozen=True)
class FarApart(Batches):
    """Rows so far apart that the last one starts `reach` scores or more into the buffer."""

    reach: int = 2**31
    lengths: tuple[int, ...] = (4096, 65536)
    cpu_lengths: tuple[int, ...] = (1000,)

    def draw_case(self, drawing: Drawing, scope: Scope) -> TopkCase:
        case = super().draw_case(drawing, scope)
        stride = units_for(self.reach, case.rows - 1)
        return dataclasses.replace(case, stride=round_up(stride, 4096))


@dataclass(frozen=True)
class Example:
    k: int
    rows: Sequence[Row]
    layout: Layout = field(default_factory=Layout)
    then: Sequence[Sequence[Row]] = ()
    """Further steps."""
    adjust: Callable[[TopkCase], TopkCase] = lambda case: case


def examples(*listed: Example) -> Callable[[Scope], Iterator[TopkCase]]:
    """Those that are within the target's limits, and small enough for the device."""

    def fitted(scope: Scope) -> Iterator[TopkCase]:
        for example in listed:
            steps = (example.rows, *example.then)
            widest = max((row.start + row.length for step in steps for row in step), default=0)
            if len(example.rows) <= most_rows(scope) and widest <= most_width(scope):
                case = example.adjust(lay_out(scope, example.k, steps, example.layout))
                if refusal(case, scope.target) is None:
                    yield case

    return fitted


ANY_LENGTH = one_of(rows.long, rows.short, rows.full, rows.empty)
CHANGING = Batches(ANY_LENGTH, beside=ANY_LENGTH, steps=(2, 3, 4), any_features=True)
SHORT_THEN_LONG = Example(
    512, [Row(5), Row(0)], then=[[Row(70000), Row(600)], [Row(0), Row(40000)]]
)


TIE_AT_RANK_K = Example(512, [Row(40000, "zeros", above=100, band=3000)] * 2)


def _shared_rows(scope: Scope) -> st.SearchStrategy[TopkCase]:
    """Many rows that several blocks share, so that a call passes many barriers."""
    batches = Batches(
        one_of(rows.full_of_noise, rows.all_close),
        one_of(rows.middling, rows.long),
        row_counts=(64, 16, 64, 128, 33),
        lengths=(131072, 262144, 262144),
        any_features=True,
    )
    each = [dataclasses.replace(batches, dtype=dtype) for dtype in limits_of(scope.target).dtypes]
    return drawn(lambda drawing: drawing.pick(*each).draw_case(drawing, scope))


def _late_warps(count: int, width: int, dtype: Dtype) -> Example:
    """The ties all fall to the first and last warp, and the others go on to a row with none."""
    tied, untied = Row(width, "plateau", band=513, place="tile-edges"), Row(width)
    loaded = Conditions(load="traffic", calls=16)
    return Example(
        512,
        [tied] * (count // 2) + [untied] * (count // 2),
        Layout(dtype),
        adjust=lambda case: dataclasses.replace(case, conditions=loaded),
    )


STANDARD_CASES = {
    "strides": Cases(
        Batches(rows.long, gaps=(1, 3, 4, 130, 4099), cpu_row_counts=(2, 3)),
        pinned=examples(Example(512, [Row(1001)] * 3, Layout(gap=2))),
        sent_by="vLLM's `sparse_attn_indexer`. On ROCm a prefill's stride can be odd",
        weight=0.5,
    ),
    "huge-offsets": Cases(
        FarApart(rows.long, row_counts=(9, 32, 33, 65), cpu_row_counts=(9,)),
        weight=0.05,
        sent_by="vLLM's `sparse_attn_indexer` for V4.1, above 2,048 decode rows",
    ),
    "unsigned-offsets": Cases(
        FarApart(rows.long, row_counts=(17, 33, 65), cpu_row_counts=(17,), reach=2**32), weight=0.03
    ),
    "leaves-inputs": Cases(
        Batches(rows.benign, min_widths=(4096, 0, 32768), any_features=True),
        pinned=examples(Example(512, [Row(1000), Row(5)], Layout(min_width=2048, gap=64))),
        weight=0.5,
        name="writes-only-out",
    ),
    "reused-buffers": Cases(
        Batches(one_of(rows.full, rows.full, ANY_LENGTH), steps=(2, 3, 4)),
        pinned=examples(Example(512, [Row(40000)], then=[[Row(40000)], [Row(5)], [Row(39000)]])),
    ),
    "current-stream": Cases(
        Batches(rows.long, lengths=(4096, 40000, 262144)),
        pinned=examples(Example(512, [Row(4096)])),
        weight=0.25,
    ),
    "under-load": Cases(
        Loaded(_shared_rows, 64, ("traffic", "sms", "traffic")),
        pinned=examples(
            _late_warps(128, 122880, "bfloat16"),  # FlashInfer 0.7.8's race
            _late_warps(128, 262144, "float32"),
            _late_warps(32, 262144, "float32"),
        ),
        weight=0.75,
    ),
    "graph-replay": Cases(CHANGING, pinned=examples(SHORT_THEN_LONG)),
    "repeatable": Cases(
        Batches(one_of(rows.tied, rows.tied, rows.long)), pinned=examples(TIE_AT_RANK_K), weight=0.5
    ),
    "replay-bits": Cases(
        Batches(one_of(rows.tied, ANY_LENGTH), steps=(2, 3), any_features=True),
        pinned=examples(SHORT_THEN_LONG, TIE_AT_RANK_K),
    ),
    "no-rows": Cases(
        Batches(rows.long, row_counts=(0,), cpu_row_counts=(0,), any_features=True),
        pinned=examples(Example(512, [], Layout(min_width=4096))),
        weight=0.1,
    ),
    "independent-rows": Cases(
        Batches(
            rows.tied,
            ANY_LENGTH,
            steps=(2,),
            row_counts=(2, 3, 8, 33),
            cpu_row_counts=(2, 3),
            any_features=True,
        ),
        pinned=examples(Example(512, TIE_AT_RANK_K.rows, then=[[Row(5), Row(5)]])),
    ),
}
