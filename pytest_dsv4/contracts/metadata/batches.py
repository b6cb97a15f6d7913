"""Strategies for one decode batch, as an engine would build it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_dsv4.contracts.drawing import Drawing
from pytest_dsv4.contracts.metadata.cases import Batch
from pytest_dsv4.contracts.metadata.limits import MetadataKeywords

_LENGTHS = (5, 9, 1, 64, 255, 256, 257, 700, 4097, 40000, 65537, 262144, 2**20 - 3, 2**20)


@dataclass(frozen=True)
class Engine(Drawing):
    """What the batches of one case share."""

    limits: MetadataKeywords
    takes_ragged: bool
    next_n: int
    slots: int
    """Requests in a batch, padding included. At least 2."""
    shortest: int
    longest: int
    told_depth: bool
    chunks: tuple[int, ...]
    """The tokens of a step that prefills."""

    def lengths(self, queries: Sequence[int]) -> tuple[int, ...]:
        """Live lengths. Only three are drawn, so that there are few choices to shrink."""
        fitting = [n for n in _LENGTHS if self.shortest <= n < self.longest]
        drawn = [self.pick(*fitting, self.longest) for _ in queries[:3]]
        return tuple(
            max(query, drawn[index % 3] - index // 3 % 4) for index, query in enumerate(queries)
        )

    def some(self) -> int:
        """How many of the slots are live, leaving at least one for padding."""
        return self.pick(1, self.slots - 1, self.slots // 2)

    def batch(self, queries: Sequence[int], pads: int, depth: int, tokens: int = 0) -> Batch:
        """Live requests, then `pads` padding requests. `tokens` is the least `num_tokens`."""
        pad_length = self.limits.pad_length or 0
        pad_query = depth if pad_length else 0
        everyone = (*queries, *[pad_query] * pads)
        lengths = (*self.lengths(queries), *[pad_length] * pads)
        return Batch(lengths, everyone, max(tokens, sum(everyone)), depth)

    def uniform(self, live: int, depth: int | None = None) -> Batch:
        depth = depth or self.next_n
        return self.batch([depth] * live, self.slots - live, depth, self.slots * depth)

    def uneven(self, count: int, total: int | None = None) -> list[int]:
        """Query lengths of 1 to `next_n` that are not all equal, summing to `total` if given."""
        if total is None:
            total = self.pick(*range(count + 1, count * self.next_n))
        queries, spare = [], total - count
        for _ in range(count):  # front-loaded, then turned round so that the long ones move
            queries.append(1 + min(spare, self.next_n - 1))
            spare -= queries[-1] - 1
        turn = self.pick(0, 1, count // 2)
        return (queries[turn:] + queries[:turn])[:: self.pick(1, -1)]


BatchKind = Callable[[Engine], Batch]


def full(engine: Engine) -> Batch:
    """Every request is live, with `next_n` tokens."""
    return filled(replace(engine, slots=engine.pick(1, engine.slots, engine.slots)))


def padded(engine: Engine) -> Batch:
    """The same shape, with padding requests at its end."""
    return engine.uniform(engine.slots if engine.limits.pad_length is None else engine.some())


def filled(engine: Engine) -> Batch:
    """The shape of `padded`, with no padding."""
    return engine.uniform(engine.slots)


def smaller(engine: Engine) -> Batch:
    """A graph of fewer requests, in the same buffers."""
    return padded(replace(engine, slots=max(2, engine.slots // 2)))


def shallow(engine: Engine) -> Batch:
    """Every request has the same number of tokens, but fewer than `next_n`."""
    return engine.uniform(engine.slots, engine.pick(*range(1, engine.next_n)))


def any_depth(engine: Engine) -> Batch:
    return shallow(engine) if engine.told_depth and engine.next_n > 1 else filled(engine)


def deep_and_shallow(engine: Engine) -> list[Batch]:
    """Steps at `next_n` and at a lesser depth, in turn."""
    kinds = engine.pick((filled, shallow, filled), (shallow, filled, shallow))
    return [kind(engine) for kind in kinds]


def ragged(engine: Engine) -> Batch:
    """Or uniform, for a target that takes nothing else."""
    if not engine.takes_ragged or engine.next_n == 1:
        return filled(engine)
    queries = engine.uneven(engine.slots)
    return engine.batch(queries, 0, max(queries))


def ragged_and_padded(engine: Engine) -> Batch:
    """Or uniform and padded, for a target that takes nothing else."""
    if not engine.takes_ragged or engine.next_n == 1 or engine.slots < 3:
        return padded(engine)
    pads = engine.pick(1, engine.slots - 2)
    queries = engine.uneven(engine.slots - pads)
    return engine.batch(queries, pads, max(queries))


def prefill(engine: Engine) -> Batch:
    """Whole prompts and later chunks, some beside a decode, in up to 16,384 tokens."""
    most = min(engine.pick(*engine.chunks), engine.longest)
    sizes = (most // engine.slots, most // engine.slots - 1, 1, 127, 129, 9)
    drawn = [engine.pick(*sizes[:2]), engine.pick(*sizes), engine.pick(*sizes)]
    queries = [max(1, min(drawn[i % 3], sizes[0])) for i in range(engine.slots)]
    return engine.batch(queries[:: engine.pick(1, -1)], 0, max(queries))


def bucketed(engine: Engine) -> Batch:
    """Padding tokens after the last request's, within what the requests could have had."""
    queries = [engine.pick(*range(1, engine.next_n + 1))] * engine.some()
    tokens = engine.pick(sum(queries) + 1, engine.slots * engine.next_n)
    return engine.batch(queries, 0, max(queries), tokens)


def with_added_tokens(engine: Engine) -> Batch:
    """A uniform batch, and the tokens that bring it up to the busiest data-parallel rank's."""
    batch = full(engine)
    added = engine.pick(engine.next_n, 1, batch.num_tokens, 2 * engine.next_n + 1)
    return replace(batch, num_tokens=batch.num_tokens + added)


def over_bucketed(engine: Engine) -> Batch:
    """A bucket of more tokens than all the requests can have."""
    most = engine.slots * engine.next_n
    return replace(filled(engine), num_tokens=engine.pick(most + 1, 2 ** most.bit_length()))


def only_padding(engine: Engine) -> Batch:
    return engine.uniform(0)


def no_tokens(engine: Engine) -> Batch:
    return Batch((), (), 0, engine.next_n)


def short(engine: Engine) -> Batch:
    """One request is shorter than its query, as padding is in an engine that counts its tokens."""
    # An engine may send uniform and ragged batches down different paths.
    batch = engine.pick(filled, ragged)(replace(engine, slots=engine.pick(2, engine.slots)))
    lengths = list(batch.lengths)
    deepest = [index for index, query in enumerate(batch.queries) if query == batch.max_query_len]
    lengths[engine.pick(deepest[-1], deepest[0])] = engine.pick(0, *range(batch.max_query_len))
    return replace(batch, lengths=tuple(lengths))


def trimmed_on_device(engine: Engine) -> Batch:
    """The host knows how many tokens there are, and shares them out evenly. The device differs."""
    count = engine.slots
    even_total = count * engine.pick(*range(2, engine.next_n)) if engine.next_n > 2 else None
    queries = engine.uneven(count, engine.pick(even_total, None))
    each, extra = divmod(sum(queries), count)
    on_host = [each + (index < extra) for index in range(count)]
    if on_host == queries:
        on_host.reverse()
    return replace(engine.batch(queries, 0, engine.next_n), cpu_queries=tuple(on_host))


def uniform_then_ragged(engine: Engine) -> list[Batch]:
    """Batches of one shape: the first, which is captured, is uniform."""
    count, most = engine.slots, engine.next_n
    exact = not engine.limits.token_padding  # then the tokens must add up to the graph's
    depth = engine.pick(*(range(2, most) if exact else range(most, 1, -1)))
    batches = [engine.batch([depth] * count, 0, most)]
    for _ in range(engine.pick(1, 2, 3)):
        pads = engine.pick(0, min(2, count - 2)) if engine.limits.pad_length == 0 else 0
        live = count - pads
        total = min(count * depth, live * most - 1)
        total = total if exact else engine.pick(total, live + 1, (total + live + 1) // 2)
        batches.append(engine.batch(engine.uneven(live, total), pads, most, count * depth))
    return batches
