"""vLLM's real indexer metadata builder, as one target for each of its decode paths."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, simulation
from pytest_dsv4.adapters.vllm.runner import INDEXER, Runner, default_builder
from pytest_dsv4.contracts.metadata.cases import BLOCK_SIZE, MAX_NEXT_N
from pytest_dsv4.core.errors import AdapterError
from pytest_dsv4.core.records import DecodeMetadata


@dataclass(frozen=True)
class Path:
    name: str
    sm: int
    flattens: bool | None
    """What the builder must have chosen; None where variable lengths take over from either."""
    adaptive: bool
    limits: Mapping[str, object]
    last_without: str = "0"
    """The last release of vLLM whose builder lacks the path."""
    last_unclaimed: str | None = None
    """The last that does not claim device query lengths and ragged graphs for it."""


# These two paths take their depth from a live request, so a batch with none is not theirs.
_UNIFORM = {"ragged": False, "idle_batches": False}
_PATHS = (
    Path("native", 90, False, False, _UNIFORM),
    # Any padding sends a batch on to the next path.
    Path("uniform", 90, True, False, {**_UNIFORM, "token_padding": False, "pad_length": None}),
    # The claims are for adaptive verification. V4.1's subclasses run these two paths without it.
    Path("flattened", 90, True, True, {}, last_unclaimed="0.28.0"),
    Path("sm100", 100, None, True, {}, "0.27.1", "0.27.1"),
)
_BLOCK_SIZES = (BLOCK_SIZE, 64, 128) if RELEASE.is_after("0.29.0") else (BLOCK_SIZE,)


def builder_targets(
    builder: type | None = None, backend: type | None = None, prefix: str = "vllm"
) -> list[type]:
    """Targets for vLLM's builder, or for a fork's subclass of it. Assign the list to a name.

    `backend` is the attention backend that makes claims for it; by default, vLLM's indexer's.
    """

    def classes(block_size: int) -> tuple[Any, Any]:
        name = "DeepseekV4" if block_size == BLOCK_SIZE else "DeepseekV41"
        chosen = backend or locate(f"{name}IndexerBackend", INDEXER)
        return builder or chosen.get_builder_cls(), chosen  # type: ignore[union-attr]

    # What vLLM's own builder has and claims follows from its release. A subclass may differ.
    is_vllms = builder is backend is None
    return [_declare(Engine(path, classes), prefix, is_vllms) for path in _PATHS]


@dataclass(frozen=True)
class Engine:
    """One builder class, on the simulated architecture of one path."""

    path: Path
    classes: Callable[[int], tuple[Any, Any]]
    """The builder and its backend, for a block size."""

    def start(
        self,
        next_n: int,
        requests: int,
        tokens: int,
        ratio: int,
        width: int,
        block_size: int,
        device: torch.device,
    ) -> Runner:
        config = simulation.config(next_n, requests, tokens, width * block_size, self.path.adaptive)
        classes, sm = self.classes(block_size), self.path.sm
        return Runner(classes, sm, config, block_size, ratio, device, block_table_width=width)

    def takes_its_path(self, builder: Any) -> bool:
        if not hasattr(builder, "use_flattening"):
            raise AdapterError("the builder's use_flattening has moved, so its path is unknown")
        varlen = getattr(builder, "supports_varlen", False)
        if self.path.flattens is None:
            return bool(varlen)
        return not varlen and builder.use_flattening == self.path.flattens


def decode_rows(built: Any) -> DecodeMetadata:
    return DecodeMetadata(built.decode.seq_lens, built.decode.block_table)


def path_target(
    engine: Engine,
    read: Callable[[Any], DecodeMetadata] = decode_rows,
    problem: AdapterError | None = None,
    **keywords: object,
) -> type:
    """`read` takes what the builder returns, and gives what the indexer's kernels get."""

    class Builder:
        def __init__(
            self,
            next_n: int,
            max_requests: int,
            max_tokens: int,
            compress_ratio: int,
            block_table_width: int,
            block_size: int,
            device: torch.device,
        ) -> None:
            if problem:
                raise problem
            sizes = (next_n, max_requests, max_tokens, compress_ratio, block_table_width)
            self._runner = engine.start(*sizes, block_size, device)
            if not engine.takes_its_path(self._runner.builder):
                raise AdapterError(f"the builder no longer takes its {engine.path.name} path")

        def plan(
            self,
            seq_lens: Tensor,
            query_start_loc: Tensor,
            query_start_loc_cpu: Tensor,
            num_tokens: int,
            max_query_len: int,
            block_table: Tensor,
        ) -> None:
            starts = (query_start_loc, query_start_loc_cpu)
            self._built = self._runner.build(
                seq_lens, *starts, num_tokens, max_query_len, block_table
            )

        def __call__(self, seq_lens: Tensor) -> DecodeMetadata:
            return DecodeMetadata(seq_lens[:0]) if self._built.decode is None else read(self._built)

    sm = engine.path.sm
    return default_builder(
        simulated=f"vLLM chose its path as SM{sm}, and DeepGEMM's schedule was left empty",
        requires="block_table",
        **engine.path.limits,
        **keywords,
    )(Builder)


def _observed(engine: Engine, is_vllms: bool, promised: bool) -> dict[str, object]:
    """The depths at which the builder takes this path, and what the engine claims for it."""
    path, cpu = engine.path, torch.device("cpu")
    runners = {n: engine.start(n, 1, n, 1, 1, BLOCK_SIZE, cpu) for n in range(1, MAX_NEXT_N + 1)}
    depths = tuple(n for n, runner in runners.items() if engine.takes_its_path(runner.builder))
    if not depths:
        if is_vllms and RELEASE.is_after(path.last_without):
            raise AdapterError(f"the builder no longer takes its {path.name} path")
        return {"unavailable": f"this builder has no {path.name} path"}
    keywords: dict[str, object] = {"next_n": depths}
    if path.adaptive and max(depths) > 1 and not promised:
        runner, (builder, backend) = runners[max(depths)], engine.classes(BLOCK_SIZE)
        with runner.simulated():
            claim = getattr(backend, "supports_device_cpu_query_lens_mismatch", lambda: False)
            deepest = runner.builder
            support = builder.get_cudagraph_support(deepest.vllm_config, deepest.kv_cache_spec)
            varlen = support.name == "ALWAYS"
            keywords.update(device_query_lengths=bool(claim()), varlen_graphs=varlen)
        if not varlen:  # the runner pads only for a graph, and a live request picks that
            keywords.update(bucket_padding=False, idle_batches=False)
    return keywords


def _declare(engine: Engine, prefix: str, is_vllms: bool) -> type:
    path, problem = engine.path, None
    promised = bool(is_vllms and path.last_unclaimed and RELEASE.is_after(path.last_unclaimed))
    keywords: dict[str, object] = {"device_query_lengths": promised, "varlen_graphs": promised}
    try:
        keywords.update(_observed(engine, is_vllms, promised))
    except Exception as cause:  # each clause then fails with this, and other contracts still run
        problem = AdapterError(
            f"vLLM's builder could not be set up: {type(cause).__name__}: {cause}"
        )
    return path_target(
        engine,
        decode_rows,
        problem,
        name=f"{prefix}/{path.name}",
        path=f"the indexer's metadata builder, {path.name} path",
        compress_ratios=(1, 2, 4),
        block_sizes=_BLOCK_SIZES,
        **keywords,
    )
