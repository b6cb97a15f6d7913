"""What a metadata target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.metadata.cases import (
    BLOCK_SIZE,
    LEAST_BLOCK_SIZE,
    MAX_CONTEXT,
    MAX_NEXT_N,
    MAX_RATIO,
    MAX_REQUESTS,
    Batch,
    MetadataCase,
)
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Keywords, Target
from pytest_dsv4.core.validation import first_breach, require, require_each


@dataclass(frozen=True)
class MetadataKeywords(Keywords):
    # Limits.
    next_n: tuple[int, ...] = tuple(range(1, MAX_NEXT_N + 1))
    compress_ratios: tuple[int, ...] = (1, 2, 4, 128)
    max_context: int = MAX_CONTEXT
    max_requests: int = MAX_REQUESTS
    block_sizes: tuple[int, ...] = (BLOCK_SIZE, 64, 128)
    pad_length: int | None = 0
    least_context: int = 0
    ragged: bool | None = None
    token_padding: bool = True
    bucket_padding: bool = True
    idle_batches: bool = True
    short_lengths: bool = True
    converted: bool = False
    # Claims.
    device_query_lengths: bool = False
    varlen_graphs: bool = False
    prefills: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("next_n", self.next_n, 1, MAX_NEXT_N)
        require_each("compress ratio", self.compress_ratios, 1, MAX_RATIO)
        require_each("block size", self.block_sizes, LEAST_BLOCK_SIZE, 1024)
        require(self.max_requests >= 512, "max_requests must be at least 512")
        require(self.max_context >= 1024, "max_context must be at least 1024")
        require(self.pad_length in (0, 1, None), "pad_length must be 0, 1 or None")
        require(self.least_context in (0, 1), "least_context must be 0 or 1")
        require(
            self.token_padding or self.pad_length != 0,
            "requests of length 0 leave tokens to pad: with token_padding=False, "
            "pad_length must be 1 or None",
        )
        for claim in filter(vars(self).get, ("device_query_lengths", "varlen_graphs")):
            ragged = self.ragged is not False
            require(ragged, f"{claim} is about ragged batches, so not with ragged=False")
            require(max(self.next_n) > 1, f"{claim} needs a next_n above 1")
        require(
            self.token_padding or not self.varlen_graphs or max(self.next_n) > 2,
            "with token_padding=False, varlen_graphs needs a next_n above 2",
        )
        require(
            self.bucket_padding or not self.varlen_graphs,
            "varlen_graphs is about buckets of tokens, so not with bucket_padding=False",
        )
        require(self.ragged is not False or not self.prefills, "prefills are ragged batches")
        require(self.capturable or not self.varlen_graphs, "varlen_graphs needs capturable=True")


limits_of = MetadataKeywords.of


def takes_ragged(target: Target) -> bool:
    """Unless it says, a target takes ragged batches if it is told where each request starts."""
    declared = limits_of(target).ragged
    told = bool(target.inputs & {"query_start_loc", "query_start_loc_cpu"})
    return told if declared is None else declared


def ratios_of(target: Target) -> tuple[int, ...]:
    told = "compress_ratio" in target.features
    return tuple(sorted(limits_of(target).compress_ratios)) if told else (1,)


def block_sizes_of(target: Target) -> tuple[int, ...]:
    """A target that is not told the size has one: 256, unless it declares another."""
    sizes = limits_of(target).block_sizes
    return sizes if "block_size" in target.features else sizes[:1]


def refusal(case: MetadataCase, target: Target) -> str | None:
    limits = limits_of(target)
    breaches = {
        f"next_n {case.next_n}": case.next_n not in limits.next_n,
        f"compress ratio {case.compress_ratio}": case.compress_ratio not in ratios_of(target),
        f"blocks of {case.block_size}": case.table_width
        and case.block_size not in block_sizes_of(target),
        f"{case.max_requests} requests": case.max_requests > limits.max_requests,
        "a prefill": case.prefills and not limits.prefills,
        "block_table": case.table_width and "block_table" not in target.features,
        "a call without block_table": not case.table_width and "block_table" in limits.requires,
    }
    steps = (_batch_refusal(batch, case.next_n, target) for batch in case.steps)
    return first_breach(breaches) or next(filter(None, steps), None)


def _batch_refusal(batch: Batch, next_n: int, target: Target) -> str | None:
    limits, ragged = limits_of(target), takes_ragged(target)
    requests = list(zip(batch.lengths, batch.queries, strict=True))
    short = {length for length, query in requests if length < query}
    told_depth = ragged or "max_query_len" in target.features
    pads_tokens = batch.num_tokens > sum(batch.queries)
    added = batch.has_added_tokens and limits.pad_length == 1
    return first_breach(
        {
            "a ragged batch": not (ragged or batch.uniform or added),
            "fewer than next_n tokens a request": not told_depth and batch.max_query_len != next_n,
            "token padding": not limits.token_padding and pads_tokens,
            "padding to a bucket": not limits.bucket_padding and pads_tokens and not batch.uniform,
            "query lengths that only the device has": batch.cpu_queries is not None
            and not limits.device_query_lengths,
            "a length below its query's": not limits.short_lengths
            and short - {limits.pad_length or None},
            "a batch with no live request": not limits.idle_batches and not any(batch.queries),
            f"contexts past {limits.max_context}": any(
                n > limits.max_context for n in batch.lengths
            ),
        }
    )


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    limits, depths = limits_of(target), range(1, min(model.next_n, MAX_NEXT_N) + 1)
    next_n = among(depths, target, "next_n")
    shapes: dict[str, object] = {
        "next_n": next_n,
        "max_context": min(limits.max_context, max(model.max_context, 1024)),
        # A claim about ragged batches cannot be tested without drafts enough.
        "device_query_lengths": limits.device_query_lengths and max(next_n) > 1,
        "varlen_graphs": limits.varlen_graphs and max(next_n) > 2 - limits.token_padding,
    }
    if "compress_ratio" in target.features:
        shapes["compress_ratios"] = among(model.ratios, target, "compress_ratios")
    if "block_size" in target.features:
        sizes = (BLOCK_SIZE,) if model.generation == "v4" else (64, 128, BLOCK_SIZE)
        shapes["block_sizes"] = among(sizes, target, "block_sizes")
    return shapes


def small_blocks(scope: Scope) -> str | None:
    return None if min(block_sizes_of(scope.target)) < BLOCK_SIZE else "does not take block_size"


def pads_with_one(scope: Scope) -> str | None:
    """With requests of length 0, an engine pads the requests to match the tokens."""
    length = limits_of(scope.target).pad_length
    return None if length == 1 else f"declares pad_length={length}"


def padding(scope: Scope) -> str | None:
    return "declares pad_length=None" if limits_of(scope.target).pad_length is None else None


def ragged(scope: Scope) -> str | None:
    return None if takes_ragged(scope.target) else "does not take ragged batches"


def drafts(scope: Scope) -> str | None:
    return None if max(limits_of(scope.target).next_n) > 1 else "declares next_n=1"


def told_depth(scope: Scope) -> str | None:
    told = takes_ragged(scope.target) or "max_query_len" in scope.target.features
    return None if told else "does not take max_query_len"


def compression(scope: Scope) -> str | None:
    return None if max(ratios_of(scope.target)) > 1 else "does not take compress_ratio"


def long_contexts(scope: Scope) -> str | None:
    most = limits_of(scope.target).max_context
    return None if most > 65536 else f"declares max_context={most}"
