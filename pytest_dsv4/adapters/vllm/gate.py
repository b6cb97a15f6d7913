"""vLLM's real gate for adaptive verification, asked about made-up backends."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.adapters.vllm.simulation import StandIn
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError
from pytest_dsv4.core.records import Backend

_GATE = "vllm.v1.worker.gpu.spec_decode.adaptive_verification"


def _group(backend: Backend) -> StandIn:
    support = locate("AttentionCGSupport", "vllm.v1.attention.backend")[backend.graph_support]
    claim = staticmethod(lambda: backend.device_query_lengths)
    builder = StandIn(
        get_cudagraph_support=lambda config, spec: support,
        get_varlen_cudagraph_max_query_len=lambda config, spec: backend.bound,
    )
    return StandIn(
        backend=type(backend.name, (), {"supports_device_cpu_query_lens_mismatch": claim}),
        layer_names=[backend.name],
        kv_cache_spec=None,
        support=support,
        metadata_builders=[builder],
        get_metadata_builder=lambda index: builder,
    )


def _weakest_support(groups: Sequence[StandIn]) -> Any:
    info = locate("AttentionCGSupportInfo", "vllm.v1.worker.gpu.attn_utils")()
    for group in groups:
        info = info.narrow(group.support, group.backend.__name__)
    return info


@target(
    "gate",
    name="vllm/gate",
    version=str(RELEASE),
    path="maybe_create_adaptive_verification_manager",
    serves="fallback",  # adaptive verification is off by default
    simulated="the backends, and the manager that the gate creates, were stand-ins",
    bounded_graphs=RELEASE.is_after("0.30.0"),
    unavailable=RELEASE.lacks("adaptive verification", "0.27.1"),
)
def gate(enabled: bool, backends: Sequence[Backend], max_query_len: int) -> bool:
    create = locate("maybe_create_adaptive_verification_manager", _GATE)
    groups = [_group(backend) for backend in backends]
    offered = {
        "enable_adaptive_verification": enabled,
        "attn_groups": [groups[:2], groups[2:]],  # one list for each KV cache group
        "req_states": StandIn(num_speculative_steps=max_query_len - 1),
        "num_bonus_tokens": 1,
        "query_start_loc": None,
        "max_total_logits": 1,
        "vllm_config": StandIn(max_concurrent_batches=2),
        "target_layer_names": {backend.name for backend in backends},
    }
    arguments = {}
    for name, parameter in inspect.signature(create).parameters.items():
        if name == "attn_cg_support":
            arguments[name] = _weakest_support(groups)
        elif name in offered:
            arguments[name] = offered[name]
        elif parameter.default is parameter.empty:
            raise AdapterError(f"the gate now takes {name!r}, which the adapter does not provide")
    locate("AdaptiveVerificationManager", _GATE)
    with mock.patch.object(sys.modules[_GATE], "AdaptiveVerificationManager"):  # it opens CUDA
        return create(**arguments) is not None
