"""vLLM's real indexer metadata builder, as one target for each of its decode paths."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE, simulation
from pytest_dsv4.contracts.metadata.cases import BLOCK_SIZE, MAX_NEXT_N
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError
from pytest_dsv4.core.records import DecodeMetadata

_INDEXER = "vllm.v1.attention.backends.mla.indexer"


@dataclass(frozen=True)
class _Path:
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
    _Path("native", 90, False, False, _UNIFORM),
    # Any padding sends a batch on to the next path.
    _Path("uniform", 90, True, False, {**_UNIFORM, "token_padding": False, "pad_length": None}),
    _Path("flattened", 90, True, True, {}, last_unclaimed="0.28.0"),
    _Path("sm100", 100, None, True, {}, "0.27.1", "0.27.1"),
)


def builder_targets(
    builder: type | None = None, backend: type | None = None, prefix: str = "vllm"
) -> list[type]:
    """Targets for vLLM's builder, or for a fork's subclass of it. Assign the list to a name.

    `backend` is the attention backend that makes claims for it; by default, vLLM's indexer's.
    """
    return [_declare(path, _Engine(path, builder, backend), prefix) for path in _PATHS]


class _Engine:
    """One builder class, on the simulated architecture of one path."""

    def __init__(self, path: _Path, builder: type | None, backend: type | None) -> None:
        self.path, self._builder, self._backend = path, builder, backend
        # What vLLM's own builder has and claims follows from its release. A subclass may differ.
        self._is_vllms = builder is backend is None

    def classes(self) -> tuple[Any, Any]:
        return (
            self._builder or locate("DeepseekV32IndexerMetadataBuilder", _INDEXER),
            self._backend or locate("DeepseekV32IndexerBackend", _INDEXER),
        )

    def simulated(self) -> contextlib.AbstractContextManager[None]:
        return simulation.as_architecture(self.path.sm, *self.classes())

    def build(
        self, next_n: int, requests: int, tokens: int, ratio: int, width: int, device: torch.device
    ) -> Any:
        config = simulation.config(next_n, requests, tokens, width * BLOCK_SIZE, self.path.adaptive)
        spec = locate("MLAAttentionSpec", "vllm.v1.kv_cache_interface")
        fields = {field.name for field in dataclasses.fields(spec)}
        compression = {
            "tokens_per_state" if "tokens_per_state" in fields else "compress_ratio": ratio
        }
        cache = spec(
            block_size=BLOCK_SIZE, num_kv_heads=1, head_size=132, dtype=torch.uint8, **compression
        )
        with self.simulated():
            return self.classes()[0](cache, ["indexer"], config, device, block_table_width=width)

    def takes_its_path(self, builder: Any) -> bool:
        if not hasattr(builder, "use_flattening"):
            raise AdapterError("the builder's use_flattening has moved, so its path is unknown")
        varlen = getattr(builder, "supports_varlen", False)
        if self.path.flattens is None:
            return bool(varlen)
        return not varlen and builder.use_flattening == self.path.flattens

    def promised(self) -> dict[str, object]:
        last = self.path.last_unclaimed
        holds = self._is_vllms and last and RELEASE.is_after(last)
        return {"device_query_lengths": True, "varlen_graphs": True} if holds else {}

    def observed(self) -> dict[str, object]:
        """The depths at which the builder takes this path, and what the engine claims for it."""
        cpu = torch.device("cpu")
        built = {n: self.build(n, 1, n, 1, 1, cpu) for n in range(1, MAX_NEXT_N + 1)}
        built = {n: builder for n, builder in built.items() if self.takes_its_path(builder)}
        if not built:
            if self._is_vllms and RELEASE.is_after(self.path.last_without):
                raise AdapterError(f"the builder no longer takes its {self.path.name} path")
            return {"unavailable": f"this builder has no {self.path.name} path"}
        keywords: dict[str, object] = {"next_n": tuple(built)}
        if self.path.adaptive and max(built) > 1 and not self.promised():
            deepest, (builder, backend) = built[max(built)], self.classes()
            with self.simulated():
                claim = getattr(backend, "supports_device_cpu_query_lens_mismatch", lambda: False)
                support = builder.get_cudagraph_support(deepest.vllm_config, deepest.kv_cache_spec)
                varlen = support.name == "ALWAYS"
                keywords.update(device_query_lengths=bool(claim()), varlen_graphs=varlen)
            if not varlen:  # the runner pads only for a graph, and a live request picks that
                keywords.update(bucket_padding=False, idle_batches=False)
        return keywords


def _declare(path: _Path, engine: _Engine, prefix: str) -> type:
    problem: AdapterError | None = None
    try:
        observed = engine.observed()
    except Exception as cause:  # each clause then fails with this, and other contracts still run
        observed = {}
        problem = AdapterError(
            f"vLLM's builder could not be set up: {type(cause).__name__}: {cause}"
        )

    class Builder:
        def __init__(
            self,
            next_n: int,
            max_requests: int,
            max_tokens: int,
            compress_ratio: int,
            block_table_width: int,
            device: torch.device,
        ) -> None:
            if problem:
                raise problem
            sizes = (next_n, max_requests, max_tokens, compress_ratio, block_table_width)
            self._builder = engine.build(*sizes, device)
            self._slots = torch.zeros(max_tokens, dtype=torch.int64, device=device)

        def plan(
            self,
            seq_lens: Tensor,
            query_start_loc: Tensor,
            query_start_loc_cpu: Tensor,
            num_tokens: int,
            max_query_len: int,
            block_table: Tensor,
        ) -> None:
            common = locate("CommonAttentionMetadata", "vllm.v1.attention.backend")(
                query_start_loc=query_start_loc,
                query_start_loc_cpu=query_start_loc_cpu,
                seq_lens=seq_lens,
                num_reqs=len(seq_lens),
                num_actual_tokens=num_tokens,
                max_query_len=max_query_len,
                max_seq_len=max(seq_lens.tolist(), default=0),
                block_table_tensor=block_table,
                slot_mapping=self._slots[:num_tokens],
            )
            with engine.simulated():
                decode = self._builder.build(0, common).decode
            self._built = DecodeMetadata(seq_lens[:0])
            if decode is not None:
                self._built = DecodeMetadata(decode.seq_lens, decode.block_table)

        def __call__(self) -> DecodeMetadata:
            return self._built

    return target(
        "metadata",
        name=f"{prefix}/{path.name}",
        version=str(RELEASE),
        path=f"the indexer's metadata builder, {path.name} path",
        simulated=f"vLLM chose its path as SM{path.sm}, and DeepGEMM's schedule was left empty",
        requires="block_table",
        compress_ratios=(1, 2, 4),
        **path.limits,
        **engine.promised(),
        **observed,
    )(Builder)
